// Makes the values of a random tensor in place, as `ops::random::bell` defines them.

struct Arguments {
  u32* pairs;
  u64 count, seed;
  float deviation;
};

DEVICE float bell(u64 seed, u64 index) {
  u64 z = seed + (index + 1) * 0x9e3779b97f4a7c15;
  z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
  z = (z ^ (z >> 27)) * 0x94d049bb133111eb;
  int sum_of_bytes;  // NVRTC has __dp4a only from 12.4 on
  asm("dp4a.u32.u32 %0, %1, 0x01010101, 0;" : "=r"(sum_of_bytes) : "r"(u32(z ^ (z >> 31))));
  return float(sum_of_bytes - 510) * (1.0f / 147.8f);
}

KERNEL fill_random(Arguments a) {
  u64 pair = u64(blockIdx.x) * THREADS + threadIdx.x;
  if (pair < a.count)
    a.pairs[pair] = FORMAT::pack(a.deviation * bell(a.seed, 2 * pair),
                                 a.deviation * bell(a.seed, 2 * pair + 1));
}
