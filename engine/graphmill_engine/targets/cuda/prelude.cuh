// What the generated kernels call. The semantics are numpy's. It includes no header, so NVRTC alone compiles it.

#define INLINE __device__ __forceinline__
#define THREADS 256
typedef unsigned long long bits64;

// A float16 is stored as its bits and computed on as a float.
#ifdef __CUDACC_RTC__
INLINE float from_half(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}
INLINE unsigned short to_half(double value) {
  unsigned short bits;
  asm("cvt.rn.f16.f64 %0, %1;" : "=h"(bits) : "d"(value));
  return bits;
}
INLINE unsigned short to_half(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
#endif

// A bfloat16 is the upper half of a float, rounded to even. Older cards have no instruction for it.
INLINE float from_bfloat(unsigned short bits) { return __int_as_float((int)((unsigned)bits << 16)); }
INLINE unsigned short to_bfloat(float value) {
  const unsigned bits = __float_as_int(value);
  return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

template <class T> INLINE T larger(T a, T b) { return a > b || a != a ? a : b; }
template <class T> INLINE T smaller(T a, T b) { return a < b || a != a ? a : b; }
INLINE bool inside(long long index, long long size) { return 0 <= index && index < size; }

// Products are fused with their sums only here.
template <class T> INLINE T multiply_add(T a, T b, T total) { return total + a * b; }
template <> INLINE float multiply_add(float a, float b, float total) { return fma(a, b, total); }
template <> INLINE double multiply_add(double a, double b, double total) { return fma(a, b, total); }

template <class T> INLINE T float_remainder(T a, T b) {
  const T rest = fmod(a, b);
  if (rest == T(0)) return copysign(T(0), b);
  return (rest < T(0)) != (b < T(0)) ? rest + b : rest;
}

template <class T> INLINE T float_floor_divide(T a, T b) {
  if (b == T(0)) return a / b;
  const T rest = fmod(a, b);
  const T quotient = (a - rest) / b - T(rest != T(0) && (rest < T(0)) != (b < T(0)));
  return quotient == T(0) ? copysign(T(0), a / b) : rint(quotient);
}

// CUDA's pow may miss by a few last places, and a whole power that falls just short would be cast to the integer below.
template <class T> INLINE T float_power(T a, T b) {
  const T power = pow(a, b);
  return b >= T(0) && a == rint(a) && b == rint(b) ? rint(power) : power;
}

// Dividing the most negative integer by -1 overflows, so that divisor is taken apart.
template <class T> INLINE bool is_minus_one(T b) { return T(-1) < T(0) && b == T(-1); }

template <class T> INLINE T integer_remainder(T a, T b) {
  if (b == T(0) || is_minus_one(b)) return T(0);
  const T rest = a % b;
  return rest != T(0) && (rest < T(0)) != (b < T(0)) ? T(rest + b) : rest;
}

template <class T> INLINE T integer_floor_divide(T a, T b) {
  if (b == T(0)) return T(0);
  if (is_minus_one(b)) return T(bits64(0) - bits64(a));
  return T(a / b - (a % b != T(0) && (a < T(0)) != (b < T(0))));
}

template <class T> INLINE T integer_power(T a, T b) {
  if (b < T(0)) return a == T(1) || is_minus_one(a) ? (b & T(1) ? a : T(1)) : T(0);
  bits64 result = 1, square = bits64(a);
  for (bits64 rest = bits64(b); rest; rest >>= 1, square *= square)
    if (rest & 1) result *= square;
  return T(result);
}

template <class T> INLINE T shift_left(T a, T b) { return bits64(b) < 8 * sizeof(T) ? T(bits64(a) << b) : T(0); }
template <class T> INLINE T shift_right(T a, T b) {
  return bits64(b) < 8 * sizeof(T) ? T(a >> b) : a < T(0) ? T(-1) : T(0);
}

// Only the first failure of a run is kept: which check it was, and two numbers for its message.
INLINE void report(bits64* errors, long long check, long long first, long long second) {
  if (atomicCAS(errors, bits64(0), bits64(check)) == 0) {
    errors[1] = bits64(first);
    errors[2] = bits64(second);
  }
}

// An index that comes from data. A bad one is reported, and the run goes on with 0 in its place.
INLINE long long look_up(long long index, long long size, bits64* errors, long long check) {
  if (inside(index, size)) return index;
  report(errors, check, index, size);
  return 0;
}

// The ways to combine two values.
struct Sum {
  template <class T> static INLINE T of(T a, T b) { return T(a + b); }
};
struct Prod {
  template <class T> static INLINE T of(T a, T b) { return T(a * b); }
};
struct Max {
  template <class T> static INLINE T of(T a, T b) { return larger(a, b); }
};
struct Min {
  template <class T> static INLINE T of(T a, T b) { return smaller(a, b); }
};

// A block is divided into teams of `team` threads (a power of two), whose members lie `stride` apart. This gives
// each thread its team's combined value, in a fixed order. Every thread of the block must call it.
template <class How, class T> INLINE T combine(T value, int member, int team, int stride) {
  __shared__ T values[THREADS];
  if (team == 1) return value;
  values[threadIdx.x] = value;
  __syncthreads();
  for (int half = team / 2; half > 0; half /= 2) {
    if (member < half) values[threadIdx.x] = How::of(values[threadIdx.x], values[threadIdx.x + half * stride]);
    __syncthreads();
  }
  value = values[threadIdx.x - member * stride];
  __syncthreads();
  return value;
}
