// Enough of CUDA to run the generated kernels on the host. Compiled with RUNTIME defined, it is the scheduler.
//
// Each thread of a block is a fibre, which runs until it reaches a barrier or ends. The fibres take their turns in
// alternating order, so a kernel that lacks a barrier reads stale values and gives a wrong answer.

struct Dim3 { unsigned x, y, z; };
extern Dim3 threadIdx, blockIdx, gridDim;
extern "C" void __syncthreads();

#ifdef RUNTIME
#include <setjmp.h>
#include <stdlib.h>
#include <ucontext.h>

Dim3 threadIdx, blockIdx, gridDim;
enum { THREADS = 256, STACK = 1 << 18 };
static jmp_buf scheduler, fibres[THREADS];
static bool finished[THREADS];
static void (*kernel)(long long*);
static long long* arguments;

extern "C" void __syncthreads() {
  if (!_setjmp(fibres[threadIdx.x])) _longjmp(scheduler, 1);
}

static void fibre() {
  for (;;) {
    __syncthreads();
    kernel(arguments);
    finished[threadIdx.x] = true;
  }
}

static void resume(unsigned thread) {
  threadIdx.x = thread;
  if (!_setjmp(scheduler)) _longjmp(fibres[thread], 1);
}

__attribute__((constructor)) static void make_fibres() {
  static ucontext_t context;
  for (threadIdx.x = 0; threadIdx.x < THREADS; ++threadIdx.x) {
    getcontext(&context);
    context.uc_stack = {malloc(STACK), 0, STACK};
    makecontext(&context, fibre, 0);
    if (!_setjmp(scheduler)) setcontext(&context);
  }
}

// Returns 1 if some threads of a block ended while others waited at a barrier.
extern "C" int launch(void (*function)(long long*), long long* values, unsigned x, unsigned y, unsigned z) {
  kernel = function, arguments = values, gridDim = {x, y, z};
  int diverged = 0;
  unsigned turn = 0;
  for (unsigned long long block = 1ULL * x * y * z; block--;) {
    blockIdx = {unsigned(block % x), unsigned(block / x % y), unsigned(block / x / y)};
    for (bool& flag : finished) flag = false;
    for (int left = THREADS; left; ++turn) {
      for (unsigned i = 0; i < THREADS; ++i) {
        const unsigned thread = turn % 2 ? THREADS - 1 - i : i;
        if (!finished[thread]) resume(thread), left -= finished[thread];
      }
      diverged |= left && left < THREADS;
    }
  }
  return diverged;
}
#else
#define __global__
#define __device__
#define __forceinline__ inline
#define __shared__ static
#define __launch_bounds__(threads)
#define __align__(bytes) __attribute__((aligned(bytes)))

// Not <cmath>, which takes longer to compile than most kernels.
#define UNARY(name) \
  inline float name(float a) { return __builtin_##name##f(a); } \
  extern "C" double name(double) noexcept;
#define BINARY(name) \
  inline float name(float a, float b) { return __builtin_##name##f(a, b); } \
  extern "C" double name(double, double) noexcept;
UNARY(floor) UNARY(ceil) UNARY(rint) UNARY(sqrt) UNARY(exp) UNARY(expm1) UNARY(log) UNARY(log1p) UNARY(erf) UNARY(fabs)
UNARY(sin) UNARY(cos) UNARY(tan) UNARY(sinh) UNARY(cosh) UNARY(tanh)
UNARY(asin) UNARY(acos) UNARY(atan) UNARY(asinh) UNARY(acosh) UNARY(atanh)
BINARY(fmod) BINARY(copysign)
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
extern "C" double fma(double, double, double) noexcept;

// CUDA does not promise an exact power, so this one falls a last place short wherever it is a whole number above 2.
template <class T> T pow(T a, T b) {
  const T power = __builtin_powl(a, b);
  const T last_place = sizeof(T) == sizeof(float) ? __FLT_EPSILON__ : __DBL_EPSILON__;
  return power > 2 && power < 1000 && power == rint(power) ? power * (1 - last_place) : power;
}

inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline int __float_as_int(float value) { return __builtin_bit_cast(int, value); }
inline float from_half(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
inline unsigned short to_half(double value) { return __builtin_bit_cast(unsigned short, _Float16(value)); }

inline unsigned long long atomicCAS(unsigned long long* place, unsigned long long expected, unsigned long long value) {
  const unsigned long long found = *place;
  if (found == expected) *place = value;
  return found;
}
#endif
