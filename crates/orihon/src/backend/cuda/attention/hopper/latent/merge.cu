// Merges the partial results of latent attention. A block takes one query at a time, and a thread
// four of its columns.

// HEADS heads of one token.
struct Merge {
  int batch, row, head;
  int first, stride, splits;  // among the partials; the unused merges at the end have no splits
};

struct Arguments {
  Results results;
  const Merge* merges;
  u32 count;
};

extern "C" __global__ void __launch_bounds__(THREADS, MERGING_BLOCKS)
    merge_latents(const __grid_constant__ Arguments a) {
  for (u32 i = blockIdx.x; i < a.count * HEADS; i += gridDim.x) {
    const Merge merge = a.merges[i / HEADS];
    const int head = merge.head + i % HEADS;
    if (!merge.splits) break;
    if (head >= a.results.heads) continue;
    const Partial* partials = a.results.partials + merge.first + i % HEADS;
    auto sums = [&](int split) {
      return __ldcg((const float4*)partials[split * merge.stride].sums + threadIdx.x);
    };
    auto totals = [&](int split) {
      return __ldcg((const float2*)&partials[split * merge.stride].origin);
    };
    Merged all;
    if (merge.splits == 2) all.add<2>(2, sums, totals);
    else all.add<8>(merge.splits, sums, totals);
    const float factor = a.results.scoring.conclude(head, all.origin, all.weight);
    if (threadIdx.x == 0) a.results.scoring.report(merge.batch, merge.row, head, all.origin);
    ((uint2*)a.results.output.at(merge.batch, merge.row, head))[threadIdx.x] = {
        OUTPUT::pack(all.sum.x * factor, all.sum.y * factor),
        OUTPUT::pack(all.sum.z * factor, all.sum.w * factor)};
  }
}
