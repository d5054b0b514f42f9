// A CUDA runtime and driver in one, with a Nano's limit, for any machine and any torch.
// A kernel is a host function that takes the launch's arguments, so its results are real.
#include <dlfcn.h>

#include <cstring>
#include <map>
#include <mutex>
#include <string>

namespace {

struct dim3 { unsigned x, y, z; };
struct Kernel { std::string name; int registers; long order; };
struct Module { std::string ptx; int cap; };
struct Function { const void *code; int registers, dynamic_bytes, carve_out; };

constexpr int kInvalid = 1, kRefused = 701, kLimit = 32768, kFreeSharedBytes = 49152, kMostSharedBytes = 65536;
thread_local int flag = 0;
std::map<const void *, Kernel> &kernels = *new std::map<const void *, Kernel>;
std::mutex lock;
using Hold = std::lock_guard<std::mutex>;

int registers_of(const void *code) { Hold hold(lock); return kernels[code].registers; }
int run(const void *code, int registers, unsigned threads, void **arguments);

}  // namespace

extern "C" {

long toy_ran = 0, toy_compiled = 0, toy_last_launch[8];
int toy_capturing = 0, toy_ignores_cap = 0, toy_lacks_compiler = 0, toy_static_bytes = 0;
int toy_carve_out = -1, toy_last_carve_out = -1, toy_lacks_carve_out = 0;
int toy_refusal = kRefused;  // The code that a kernel with too many registers gets.
void (*toy_on_refusal)() = nullptr;

void toy_needs(const char *name, int registers) {
  Hold hold(lock);
  for (auto &each : kernels)
    if (strstr(each.second.name.c_str(), name)) each.second.registers = registers;
}

void **__cudaRegisterFatBinary(void *) { return nullptr; }
void __cudaRegisterFunction(void **, const void *code, char *, const char *name) {
  static long order = 0;
  Hold hold(lock);
  kernels[code] = {name, 16, order++};
}
int cudaPeekAtLastError() { return flag; }
int cudaGetLastError() { int error = flag; flag = 0; return error; }
const char *cudaGetErrorString(int error) {
  return error == kRefused ? "too many resources requested for launch"
       : error == kInvalid ? "invalid argument" : "invalid configuration argument";
}
int cudaFuncSetAttribute(const void *, int, int bytes) { return bytes > kMostSharedBytes ? flag = kInvalid : 0; }
void cublasSgemmBatched() {}
void cublasSgemmStridedBatched() {}
int cudaFuncGetAttributes(int *attributes, const void *code) {
  attributes[7] = registers_of(code), attributes[8] = 53, attributes[12] = toy_carve_out;
  return 0;
}

int cudaLaunchKernel(const void *code, dim3, dim3 block, void **arguments, size_t shared, void *) {
  if (shared > kMostSharedBytes) return flag = kInvalid;
  int error = run(code, registers_of(code), block.x * block.y * block.z, arguments);
  if (error && toy_on_refusal) toy_on_refusal();
  return error ? flag = error : 0;
}

int cuCtxGetCurrent(void **context) { *context = &kernels; return 0; }
int cuCtxGetDevice(int *device) { return *device = 0; }
int cuDeviceGetAttribute(int *value, int attribute, int) {
  *value = attribute == 12 ? kLimit : attribute == 75 ? 5 : 3;
  return 0;
}
int cuStreamIsCapturing(void *, int *status) { *status = toy_capturing; return 0; }
int cuModuleLoadDataEx(Module **module, const char *ptx, unsigned, int *, long *values) {
  if (toy_lacks_compiler) return 221;
  toy_compiled++;
  *module = new Module{ptx, static_cast<int>(values[0])};
  return 0;
}
int cuModuleGetFunction(Function **function, Module *module, const char *name) {
  Hold hold(lock);
  const std::pair<const void *const, Kernel> *first = nullptr;  // A later copy may be unloaded.
  for (auto &each : kernels)
    if (each.second.name == name && (!first || each.second.order < first->second.order)) first = &each;
  if (!first || module->ptx.find(name) == std::string::npos) return 500;
  int registers = toy_ignores_cap ? first->second.registers : module->cap;
  *function = new Function{first->first, registers, kFreeSharedBytes - toy_static_bytes, -1};
  return 0;
}
int cuFuncGetAttribute(int *value, int attribute, Function *function) {
  if (attribute == 9 && toy_lacks_carve_out) return kInvalid;
  *value = attribute == 5 ? 53 : attribute == 4 ? function->registers
         : attribute == 9 ? function->carve_out
         : attribute == 8 ? function->dynamic_bytes : kLimit / function->registers;
  return 0;
}
int cuFuncGetName(const char **name, Function *function) { return *name = kernels[function->code].name.c_str(), 0; }
int cuGetProcAddress_v2(const char *name, void **found) {
  Dl_info self;
  dladdr(&toy_ran, &self);
  return *found = dlsym(dlopen(self.dli_fname, RTLD_LAZY), name), 0;
}
int cuFuncSetAttribute(Function *function, int attribute, int value) {
  (attribute == 9 ? function->carve_out : function->dynamic_bytes) = value;
  return 0;
}
int cuLaunchKernel(Function *function, unsigned gx, unsigned gy, unsigned gz, unsigned x, unsigned y,
                   unsigned z, unsigned shared, void *stream, void **arguments, void **) {
  const long given[] = {gx, gy, gz, x, y, z, shared, reinterpret_cast<long>(stream)};
  memcpy(toy_last_launch, given, sizeof given);
  toy_last_carve_out = function->carve_out;
  if (shared > function->dynamic_bytes) return kInvalid;
  return run(function->code, function->registers, x * y * z, arguments);
}

}  // extern "C"

namespace {

int run(const void *code, int registers, unsigned threads, void **arguments) {
  if (!threads || threads > 1024) return 9;
  if (registers * threads > kLimit) return toy_refusal;
  toy_ran++;
  reinterpret_cast<void (*)(void **)>(code)(arguments);
  return 0;
}

}  // namespace
