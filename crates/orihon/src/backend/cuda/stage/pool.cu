// Makes one vector of each entry's rows. blockIdx.x is the entry, and a thread has one column.

struct Arguments {
  const int* ranges;  // for each entry, the first row that counts and the one after the last
  const float* hidden;
  float* vectors;
  int width;
  int takes_highest;  // or else the mean
};

KERNEL pool(Arguments a) {
  const int column = blockIdx.y * THREADS + threadIdx.x;
  if (column >= a.width) return;
  const int first = a.ranges[2 * blockIdx.x], end = a.ranges[2 * blockIdx.x + 1];
  float sum = 0, highest = -INFINITY;
#pragma unroll 8
  for (int row = first; row < end; row++) {
    const float x = a.hidden[u64(row) * a.width + column];
    sum += x, highest = fmaxf(highest, x);
  }
  // The highest alone would hide a NaN.
  a.vectors[u64(blockIdx.x) * a.width + column] =
      a.takes_highest && sum == sum ? highest : sum / (end - first);
}
