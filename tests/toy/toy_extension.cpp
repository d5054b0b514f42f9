// An extension that mishandles a refused launch in each of the usual ways. It is called through
// pybind11 and through ctypes. With -DPLAIN it has no pybind11, and nothing that ends the process.
#include <cassert>
#include <cstdio>
#include <cstdlib>

struct dim3 { unsigned x, y, z; };
extern "C" {
int cudaLaunchKernel(const void *, dim3, dim3, void **, size_t, void *);
int cudaFuncSetAttribute(const void *, int, int);
int cudaGetLastError();
void **__cudaRegisterFatBinary(void *);
void __cudaRegisterFunction(void **, const void *, char *, const char *);
}

__attribute__((section(".nv_fatbin"), used)) static const unsigned char images[] = {
#include IMAGES
};

static float &first_of(void **arguments) { return **static_cast<float **>(arguments[0]); }
static void add_kernel(void **arguments) { first_of(arguments) += 1; }
namespace { void double_kernel(void **arguments) { first_of(arguments) *= 2; } }
void scale_kernel(void **arguments) { first_of(arguments) *= 3; }

static bool registered = [] {
  void **handle = __cudaRegisterFatBinary(nullptr);
  __cudaRegisterFunction(handle, (void *)add_kernel, nullptr, "_Z10add_kernelPPv");
  __cudaRegisterFunction(handle, (void *)double_kernel, nullptr, "_ZN14_GLOBAL__N__ab13double_kernelEPPv");
  __cudaRegisterFunction(handle, (void *)scale_kernel, nullptr, "_Z12scale_kernelPPv");
  return true;
}();

static int launch(void (*kernel)(void **), long place, unsigned width = 256, size_t shared = 48) {
  void *arguments[] = {&place};
  return cudaLaunchKernel((void *)kernel, {7, 6, 5}, {width, 2, 2}, arguments, shared, (void *)0x123456789a);
}

extern "C" {

void ignores(long place) { launch(add_kernel, place), launch(double_kernel, place); }
void prints(long place) {
  launch(add_kernel, place);
  if (cudaGetLastError()) puts("error in add_kernel"), fflush(stdout);
  launch(double_kernel, place);
}
int returns(long place) { return launch(add_kernel, place) ? cudaGetLastError() : launch(double_kernel, place); }
void waits(long place) {
  while (*reinterpret_cast<volatile float *>(place) < 2) launch(add_kernel, place);
  launch(double_kernel, place);
}
void waits_and_checks(long place) {
  while (*reinterpret_cast<volatile float *>(place) < 2 && !cudaGetLastError()) launch(add_kernel, place);
  launch(double_kernel, place);
}
void retries(long place) {
  if (launch(add_kernel, place)) cudaGetLastError(), launch(add_kernel, place, 1);
  launch(double_kernel, place);
}
void goes_on_with_other_work(long place) {
  if (launch(add_kernel, place)) cudaGetLastError();
  launch(add_kernel, reinterpret_cast<long>(new float(0)), 1);
}
void has_a_second_kernel(long place) { if (launch(add_kernel, place)) cudaGetLastError(), launch(scale_kernel, place); }
void shares(long place) { launch(scale_kernel, place); }
int has_no_threads(long place) { launch(add_kernel, place, 0); return cudaGetLastError(); }

void starves(long place) { launch(scale_kernel, place, 9999); }

// These ask for shared memory, and add 1.
static int ask(int bytes) { return cudaFuncSetAttribute((void *)add_kernel, 8, bytes); }
int asks_and_returns(long place, int bytes) { return ask(bytes) || launch(add_kernel, place, 256, bytes); }
void asks_and_ignores(long place, int bytes) { ask(bytes), launch(add_kernel, place, 256, bytes); }
void asks_what_fits(long place, int bytes) {
  while (ask(bytes)) cudaGetLastError(), bytes /= 2;
  if (place) launch(add_kernel, place, 256, bytes);
}

#ifdef ASSERTS
#define ASSERT_EXPANDED(condition) assert(condition)
void asserts(long place) { launch(add_kernel, place); ASSERT_EXPANDED(ASSERTS); }
#endif

#ifdef SAVES
void saves(const char *path) {
  float result = 1;
  if (returns(reinterpret_cast<long>(&result))) SAVES;
  FILE *file = fopen(path, "w");
  fprintf(file, "%g", result), fclose(file);
}
#endif

#ifdef RAISES
void raises() { throw 1; }
#endif

#ifdef CALLS
void CALLS();
void multiplies() { CALLS(); }
#endif

#ifndef PLAIN
void exits(long place) {
  launch(add_kernel, place);
  if (cudaGetLastError()) exit(3);
  launch(double_kernel, place);
}
void asks_or_exits(long place, int bytes) { if (asks_and_returns(place, bytes)) exit(3); }
#endif

}  // extern "C"

#ifndef PLAIN
#include <pybind11/pybind11.h>
#include <thread>
namespace py = pybind11;

static void check() { if (cudaGetLastError()) throw std::runtime_error("too many resources requested for launch"); }
static void quietly(long place) noexcept { ignores(place); }
struct Flush { long place; ~Flush() { ignores(place); } };

struct Layer {};
static void method(Layer &, long place) { exits(place); }

PYBIND11_MODULE(toy, m) {
  m.def("ignores", ignores).def("prints", prints).def("exits", exits).def("waits", waits);
  m.def("asks_or_exits", asks_or_exits);
  m.def("shares", shares).def("has_no_threads", has_no_threads);
  m.def("without_gil", exits, py::call_guard<py::gil_scoped_release>());
  m.def("catches", [](long place) { try { ignores(place); } catch (...) {} });
  m.def("in_a_thread", [](long place) { std::thread(prints, place).join(); });
  m.def("no_threads_in_a_thread", [](long place) { std::thread(has_no_threads, place).join(); });
  // A C++ exception from the launch would abort each of these three.
  m.def("in_noexcept", [](long place) { quietly(place), check(); });
  m.def("in_a_destructor", [](long place) { { Flush flush{place}; } check(); });
  m.def("beside_a_thread", [](long place) { std::thread idle([] {}); ignores(place), idle.join(), check(); });
  m.def("goes_on", [](long place) { launch(add_kernel, place), *reinterpret_cast<float *>(place) = -1; });
  m.def("in_openmp", [](long place) {
#pragma omp parallel num_threads(1)
    exits(place);
  });
  // Like OpenPCDet's, this fills an argument that no version counter knows of.
  m.def("fill", [](long from, long to, long count, bool adds) {
    float *given = reinterpret_cast<float *>(from), *out = reinterpret_cast<float *>(to);
    for (long i = 0; i < count; i++) out[i] = 4 * given[i] + (adds ? out[i] : 0);
  });
  m.def_submodule("inner").def("nested", exits);
  py::class_<Layer>(m, "Layer").def(py::init<>()).def("method", method).def("__call__", method);
}

// Each function launches, and then gives what the Python function in `answers` does.
template <typename... Rest>
static void define(py::module &m, const char *name) {
  py::handle answers = m.attr("answers");
  m.def(name, [=](py::object first, Rest... rest) -> py::object {
    float place = 0;
    exits(reinterpret_cast<long>(&place));
    return answers.contains(name) ? answers[name](first, rest...) : py::none();
  });
}

// The functions of pointnet2_ops, and their numbers of arguments.
PYBIND11_MODULE(toy_points, m) {
  using O = py::object;
  m.attr("answers") = py::dict().release();
  for (auto name : {"gather_points", "group_points", "furthest_point_sampling", "three_nn"})
    define<O>(m, name);
  for (auto name : {"gather_points_grad", "group_points_grad", "three_interpolate"})
    define<O, O>(m, name);
  for (auto name : {"three_interpolate_grad", "ball_query"}) define<O, O, O>(m, name);
}
#endif
