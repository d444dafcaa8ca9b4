// What all kernels share. NVRTC has no toolkit headers, so the formats are written out here.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define DEVICE __device__ __forceinline__
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS)
#define INFINITY __int_as_float(0x7f800000)
#define ALL_LANES 0xffffffff
#define LOG2_E 1.4426950408889634f

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;

DEVICE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Three axes of a tensor, with strides in bytes.
struct Strided {
  char* start;
  u64 strides[3];

  DEVICE char* at(u32 a, u32 b, u32 c) const {
    return start + a * strides[0] + b * strides[1] + c * strides[2];
  }
};

// c += a b, for a 16 x 16 and b 16 x 8, in the fragments of mma.sync.
#define DEFINE_MMA(format)                                                                         \
  static DEVICE void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {                       \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." format "." format ".f32 "                         \
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                                    \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                           \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                           \
  }

// Four matrices of eight rows by sixteen bytes, whose rows the lanes name.
template <bool TRANSPOSE> DEVICE void load_matrices(u32 (&to)[4], u32 address) {
#define LDMATRIX(form)                                                                             \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0,%1,%2,%3}, [%4];"             \
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])                                \
               : "r"(address)                                                                      \
               : "memory")
  if (TRANSPOSE) LDMATRIX(".trans");
  else LDMATRIX("");
}

// A narrow format is handled in pairs, the first value in the low half.
struct Bf16 {
  using Stored = u16;
  static DEVICE u32 pack(float first, float second) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
    return pair;
  }
  static DEVICE float2 unpack(u32 pair) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  }
  DEFINE_MMA("bf16")
};

struct F16 {
  using Stored = u16;
  static DEVICE u32 pack(float first, float second) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
    return pair;
  }
  static DEVICE float2 unpack(u32 pair) {
    float2 wide;
    asm("{ .reg .f16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; }"
        : "=f"(wide.x), "=f"(wide.y)
        : "r"(pair));
    return wide;
  }
  DEFINE_MMA("f16")
};

struct F32 {
  using Stored = float;

  // c += a b, for a 16 x 8 and b 8 x 8. A tensor core sees only the upper 19 bits of a number, so
  // what they leave makes two more products. It also truncates its sums, so those are kept short.
  static DEVICE void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    auto upper = [](u32 x) { return x & 0xffffe000; };
    auto rest = [&](u32 x) {
      return __float_as_uint(__uint_as_float(x) - __uint_as_float(upper(x)));
    };
    float sum[4] = {};
    auto add = [&](bool rest_of_a, bool rest_of_b) {
      auto of_a = [&](u32 x) { return rest_of_a ? rest(x) : upper(x); };
      auto of_b = [&](u32 x) { return rest_of_b ? rest(x) : upper(x); };
      asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
          "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
          : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
          : "r"(of_a(a[0])), "r"(of_a(a[1])), "r"(of_a(a[2])), "r"(of_a(a[3])), "r"(of_b(b0)),
            "r"(of_b(b1)));
    };
    add(true, false), add(false, true), add(false, false);
    for (int i = 0; i < 4; i++) c[i] += sum[i];
  }
};

// e4m3, whose conversions saturate. Cards before sm_89 have no instructions for it.
struct Fp8 {
  using Stored = u8;

  static DEVICE u32 pack(float first, float second) {
#if __CUDA_ARCH__ >= 890
    u16 pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(first), "f"(second));
    return pair;
#else
    auto one = [](float value) -> u32 {
      float magnitude = fminf(fabsf(value), 448);
      u32 bits = __float_as_uint(magnitude) - (120 << 23);
      u32 normal = (bits + 0x7ffff + (bits >> 20 & 1)) >> 20;
      u32 code = magnitude < 1 / 64.f ? __float2int_rn(magnitude * 512) : normal;
      return value == value ? code | (__float_as_uint(value) >> 24 & 0x80) : 0x7f;
    };
    return one(first) | one(second) << 8;
#endif
  }
  // The pair in the low half as a pair of F16, which is exact.
  static DEVICE u32 to_halves(u32 pair) {
    u32 halves;
#if __CUDA_ARCH__ >= 890
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(u16(pair)));
#else
    u32 high = __byte_perm(pair, 0, 0x1404), magnitudes = high & 0x7f007f00;
    // Only the NaN carries into the top bit of the exponent. The factor of 256 mends the bias.
    u32 moved = (high & 0x80008000) | (magnitudes | ((magnitudes + 0x1000100) & 0x80008000)) >> 1;
    asm("mul.f16x2 %0, %1, %2;" : "=r"(halves) : "r"(moved), "r"(0x5c005c00));
#endif
    return halves;
  }
  static DEVICE float2 unpack(u32 pair) { return F16::unpack(to_halves(pair)); }
};

// A mask's byte, as what it adds to a score.
struct Bool {
  using Stored = u8;

  static DEVICE float2 unpack(u32 byte) { return {byte ? 0 : -INFINITY, 0}; }
};

template <class Format> DEVICE float read(const char* numbers, int index) {
  auto stored = ((const typename Format::Stored*)numbers)[index];
  if constexpr (same<Format, F32>) return stored;
  else return Format::unpack(stored).x;
}

template <class Format> DEVICE void write(char* numbers, int index, float value) {
  auto& stored = ((typename Format::Stored*)numbers)[index];
  if constexpr (same<Format, F32>) stored = value;
  else stored = Format::pack(value, 0);
}

// The pair is aligned to its size.
template <class Format>
DEVICE void write_pair(char* numbers, int index, float first, float second) {
  char* at = numbers + index * sizeof(typename Format::Stored);
  if constexpr (same<Format, F32>) *(float2*)at = {first, second};
  else if constexpr (same<Format, Fp8>) *(u16*)at = Format::pack(first, second);
  else *(u32*)at = Format::pack(first, second);
}

// Eight neighbouring values: the unit of the kernels that only stream through memory.
struct Eight {
  float at[8];

  static DEVICE Eight load(const float* from) {
    float4 a = *(const float4*)from, b = *(const float4*)(from + 4);
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
  }
  template <class Format> static DEVICE Eight load(const u16* from) {
    uint4 pairs = *(const uint4*)from;
    float2 a = Format::unpack(pairs.x), b = Format::unpack(pairs.y);
    float2 c = Format::unpack(pairs.z), d = Format::unpack(pairs.w);
    return {{a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y}};
  }
  DEVICE void store(float* to) const {
    *(float4*)to = {at[0], at[1], at[2], at[3]};
    *(float4*)(to + 4) = {at[4], at[5], at[6], at[7]};
  }
  template <class Format> DEVICE void store(u16* to) const {
    *(uint4*)to = {Format::pack(at[0], at[1]), Format::pack(at[2], at[3]),
                   Format::pack(at[4], at[5]), Format::pack(at[6], at[7])};
  }
  // In f32 or in 16 bits, from number `index` on.
  template <class Format> static DEVICE Eight read(const char* numbers, u64 index) {
    if constexpr (same<Format, F32>) return load((const float*)numbers + index);
    else return load<Format>((const u16*)numbers + index);
  }
  template <class Format> DEVICE void write(char* numbers, u64 index) const {
    auto four = [&](int i) {
      return Fp8::pack(at[i], at[i + 1]) | Fp8::pack(at[i + 2], at[i + 3]) << 16;
    };
    if constexpr (same<Format, F32>) store((float*)numbers + index);
    else if constexpr (same<Format, Fp8>) *(uint2*)(numbers + index) = {four(0), four(4)};
    else store<Format>((u16*)numbers + index);
  }
  DEVICE void add(const Eight& other) {
    for (int i = 0; i < 8; i++) at[i] += other.at[i];
  }
  // Stores them times `scale`, or adds that.
  DEVICE void put(float* to, float scale, bool adds) const {
    Eight sums = adds ? load(to) : Eight{};
    for (int i = 0; i < 8; i++) sums.at[i] = fmaf(at[i], scale, sums.at[i]);
    sums.store(to);
  }
};

struct Sum {
  template <class T> DEVICE T operator()(T a, T b) const { return a + b; }
};
struct Max {
  template <class T> DEVICE T operator()(T a, T b) const { return a > b ? a : b; }
};

// Combines each run of `LANES` lanes, and gives all of them the result.
template <int LANES = 32, class T, class Combine> DEVICE T across_lanes(T value, Combine combine) {
#pragma unroll
  for (int distance = LANES / 2; distance > 0; distance /= 2)
    value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
  return value;
}

// The same over the block, whose size is a power of two. Every thread has to call it.
template <class T, class Combine> DEVICE T across_block(T value, Combine combine) {
  __shared__ T of_warp[THREADS / 32];
  value = across_lanes(value, combine);
  __syncthreads();
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  return across_lanes<THREADS / 32>(of_warp[threadIdx.x % (THREADS / 32)], combine);
}

DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float sigmoid(float x) { return fast_reciprocal(1 + fast_exp2(-LOG2_E * x)); }

DEVICE float silu(float x) { return x * sigmoid(x); }

// Says what the L2 cache should evict first: the lines that a load brings, or as usual the oldest.
DEVICE u64 eviction_policy(bool own_lines) {
  u64 own, oldest;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(own));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(oldest));
  return own_lines ? own : oldest;
}

DEVICE void end_load() { asm volatile("cp.async.commit_group;"); }

// Waits for all of this thread's loads but the LATEST.
template <int LATEST> DEVICE void await_loads() {
  asm volatile("cp.async.wait_group %0;" ::"n"(LATEST) : "memory");
}

// A kernel whose spec is `early` starts while the one before it still runs. Until `await_earlier`
// it may only read what no kernel writes, or what an earlier one had waited for before it called
// `let_next_start`. At least one of its threads has to wait.
DEVICE void await_earlier() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The next kernel may start once a thread of each block has called this.
DEVICE void let_next_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}
