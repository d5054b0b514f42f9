// A library as nvcc builds it by default. It imports no launcher, and looks the driver's up at its
// first call. With -DGETS_PROC_ADDRESS it does so as CUDA 11.3 and later do.
#include <dlfcn.h>
#include <pthread.h>
#include <sys/mman.h>

__attribute__((section(".nv_fatbin"), used)) static const unsigned char images[] = {
#include IMAGES
};
void *uses_shared_memory = (void *)shm_open;  // A real runtime is known by this import.

static const char kName[] = "_Z10add_kernelPPv";
static void add_kernel(void **arguments) { **static_cast<float **>(arguments[0]) += 1; }
static void *driver, *function;
static int (*launcher)(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, void **, void **);

template <typename... Arguments>
static void call(void *address, Arguments... arguments) { ((int (*)(Arguments...))address)(arguments...); }

static void *find(const char *name) {
#ifdef GETS_PROC_ADDRESS
  void *found = nullptr;
  call(dlsym(driver, "cuGetProcAddress_v2"), name, &found);
  return found;
#else
  return dlsym(driver, name);
#endif
}

static void start() {
  driver = dlopen(DRIVER, RTLD_NOW);
  call(find("__cudaRegisterFunction"), nullptr, add_kernel, nullptr, kName);
  void *module;
  long registers = 40;  // Too many for 1024 threads.
  call(find("cuModuleLoadDataEx"), &module, kName, 1u, nullptr, &registers);
  call(find("cuModuleGetFunction"), &function, module, kName);
  launcher = (decltype(launcher))find("cuLaunchKernel");
}

static int launch(long place, unsigned width) {
  if (!driver) start();
  void *arguments[] = {&place};
  return launcher(function, 7, 6, 5, width, 2, 2, 48, (void *)0x123456789a, arguments, nullptr);
}

extern "C" {
void fits(long place) { launch(place, 8); }
void ignores(long place) { launch(place, 256); }
void in_a_thread(long place) {
  pthread_t thread;
  pthread_create(&thread, nullptr, [](void *place) -> void * { return ignores((long)place), nullptr; }, (void *)place);
  pthread_join(thread, nullptr);
}
bool finds_its_own_names() { return dlsym(RTLD_DEFAULT, "finds_its_own_names"); }
}
