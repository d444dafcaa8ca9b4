// The products of `products.cuh` in e4m3: 64 x 32 by 32 x N. The rows of b's tile are columns of d.

#define BIND_PAIRS_4(i) "+r"(d[i]), "+r"(d[i + 1]), "+r"(d[i + 2]), "+r"(d[i + 3])
#define BIND_PAIRS_16(i) \
  BIND_PAIRS_4(i), BIND_PAIRS_4(i + 4), BIND_PAIRS_4(i + 8), BIND_PAIRS_4(i + 12)
#define BIND_PAIRS_32(i) BIND_PAIRS_16(i), BIND_PAIRS_16(i + 16)
#define SUMS_36 SUMS_32 ",%32,%33,%34,%35"
#define SUMS_68 SUMS_64 ",%64,%65,%66,%67"
#define BIND_36(i) BIND_32(i), BIND_4(i + 32)
#define BIND_68(i) BIND_64(i), BIND_4(i + 64)

// The letters number the operands that follow the sums.
#define DEFINE_FP8_WGMMA(n, format, Sum, sums, BIND, A, B, C, D, E, F)                             \
  DEVICE void multiply_fp8(Sum (&d)[sums], const u32 (&a)[4], Operand b, bool add) {               \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #F ", 0;"                                      \
                 "wgmma.mma_async.sync.aligned.m64n" #n "k32." #format ".e4m3.e4m3"                \
                 "{" SUMS_##sums "}, {%" #A ",%" #B ",%" #C ",%" #D "}, %" #E ", p, 1, 1; }"       \
                 : BIND(0)                                                                         \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.descriptor()),                \
                   "r"(int(add)));                                                                 \
  }
// Sums 2i and 2i + 1 are the pair of F16 in register i.
DEFINE_FP8_WGMMA(128, f16, u32, 32, BIND_PAIRS_32, 32, 33, 34, 35, 36, 37)
DEFINE_FP8_WGMMA(72, f32, float, 36, BIND_36, 36, 37, 38, 39, 40, 41)
DEFINE_FP8_WGMMA(136, f32, float, 68, BIND_68, 68, 69, 70, 71, 72, 73)
