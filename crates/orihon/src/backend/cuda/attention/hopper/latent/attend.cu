// Latent attention for Hopper. A block stays on its multiprocessor and follows a chain of items.
//
// The sums of 64 queries fill the registers of two warpgroups, so the roles are split by product:
// one warpgroup copies, one scores and takes the softmax, and two add up a half of the latent each.
// The first half of a tile is added at once. The second waits until the next tile is being scored,
// so that the tensor cores have work during its softmax.
//
// The two blocks of a cluster have 64 heads each, and share their copies of the latents.

extern "C" __global__ void __launch_bounds__(THREADS, 1)
#if CLUSTER > 1
    __cluster_dims__(CLUSTER, 1, 1)
#endif
    attend_to_latents(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *(Shared*)memory;
  const int tokens = a.items[blockIdx.x / CLUSTER].tokens;
  if (threadIdx.x == 0) {
    shared.half_ring.init(4 * CLUSTER);
    shared.rotary_ring.init(8);
    shared.query_ring.init(4);
    for (auto& barriers : shared.weighed)
      for (Barrier& barrier : barriers) barrier.init(4);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    publish_to_engines();
  }
  if (threadIdx.x >= 32 && threadIdx.x < 35)
    asm volatile("prefetch.tensormap [%0];" ::"l"(&a.queries + threadIdx.x % 32));
  __syncthreads();
  meet_cluster();
  if (uniform(tokens) == 0) return;
  const int warp = uniform(threadIdx.x / 32);
  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 32;");
    if (warp == 0) copy_halves(a, shared);
    if (warp == 1) copy_rotary(a, shared);
    if (warp == 2) copy_other_queries(a, shared);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 160;");
    if (warp < 8) {
      Scorer scorer(a.results, shared);
      for_items(a, [&](const Item& item) { scorer.take(item); });
    } else {
      Adder adder(a.results, shared, warp / 4 - 2);
      for_items(a, [&](const Item& item) { adder.take(item); });
    }
  }
  // A block has to stay while another may arrive at its barriers.
  meet_cluster();
}
