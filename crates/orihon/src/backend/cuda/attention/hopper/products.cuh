// The products of attention: 64 x 16 by 16 x N, in CACHE.

#define TYPES_Bf16 ".f32.bf16.bf16 "
#define TYPES_F16 ".f32.f16.f16 "
#define TYPES(format) JOIN(TYPES_, format)

// d = a b, or d += a b. The rows of b's tile are columns of d, or with TRANSPOSE the inner axis.
// With TRANSPOSE_A those of a's tile are the inner axis too. The letters number the operands that
// follow the sums.
#define DEFINE_WGMMA(n, sums, A, B, C, D, E, F, G)                                                 \
  template <int TRANSPOSE = 0, int TRANSPOSE_A = 0>                                                \
  DEVICE void multiply(float (&d)[sums], Operand a, Operand b, bool add) {                         \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #C ", 0;"                                      \
                 "wgmma.mma_async.sync.aligned.m64n" #n "k16" TYPES(CACHE)                         \
                 "{" SUMS_##sums "}, %" #A ", %" #B ", p, 1, 1, %" #E ", %" #D "; }"               \
                 : BIND_##sums(0)                                                                  \
                 : "l"(a.descriptor()), "l"(b.descriptor()), "r"(int(add)), "n"(TRANSPOSE),        \
                   "n"(TRANSPOSE_A));                                                              \
  }                                                                                                \
  template <int TRANSPOSE = 0>                                                                     \
  DEVICE void multiply(float (&d)[sums], const u32 (&a)[4], Operand b, bool add) {                 \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #F ", 0;"                                      \
                 "wgmma.mma_async.sync.aligned.m64n" #n "k16" TYPES(CACHE)                         \
                 "{" SUMS_##sums "}, {%" #A ",%" #B ",%" #C ",%" #D "}, %" #E ","                  \
                 "p, 1, 1, %" #G "; }"                                                             \
                 : BIND_##sums(0)                                                                  \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.descriptor()), "r"(int(add)), \
                   "n"(TRANSPOSE));                                                                \
  }
DEFINE_WGMMA(32, 16, 16, 17, 18, 19, 20, 21, 22)
DEFINE_WGMMA(64, 32, 32, 33, 34, 35, 36, 37, 38)
DEFINE_WGMMA(128, 64, 64, 65, 66, 67, 68, 69, 70)
DEFINE_WGMMA(192, 96, 96, 97, 98, 99, 100, 101, 102)
DEFINE_WGMMA(256, 128, 128, 129, 130, 131, 132, 133, 134)
