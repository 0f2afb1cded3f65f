// Attention in one pass over the keys, with a running softmax, so scores never reach memory.
// A block takes WARPS * ROWS queries of one head, and goes through the keys 32 at a time.
extern "C" __global__ void __launch_bounds__(128) $name($parameters) {
  typedef $index_type index_t;
  constexpr int WARPS = 4, ROWS = $rows, TILE = 32;
  constexpr int HEADS = $heads, SHARING = $sharing, QUERIES = $queries, KEYS = $keys;
  constexpr int SIZE = $size, WIDTH = $width, PER_LANE = (WIDTH + 31) / 32;
  constexpr int BLOCKS_PER_HEAD = (QUERIES + WARPS * ROWS - 1) / (WARPS * ROWS);
  constexpr bool CAUSAL = $causal;
  const float HIDDEN = __int_as_float(0xff800000);

  __shared__ __align__(16) float scaled[WARPS][SIZE][ROWS];
  __shared__ __align__(16) float weights[WARPS][TILE][ROWS];
  // Holds keys and values in turn. The odd length puts each key's row in a bank of its own.
  __shared__ float tile[TILE][(SIZE > WIDTH ? SIZE : WIDTH) | 1];

  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const index_t head = blockIdx.x / BLOCKS_PER_HEAD % HEADS, group = head / SHARING;
  const index_t batch = blockIdx.x / BLOCKS_PER_HEAD / HEADS;
  const int block_first = blockIdx.x % BLOCKS_PER_HEAD * WARPS * ROWS;
  const int first = block_first + warp * ROWS, block_end = block_first + WARPS * ROWS;
  const int end = CAUSAL && block_end < KEYS ? block_end : KEYS;

  for (int i = lane; i < ROWS * SIZE; i += 32) {
    const index_t query = first + i / SIZE, d = i % SIZE;
    scaled[warp][d][i / SIZE] = query < QUERIES ? $load_query * $scale : 0.0f;
  }
  float peak[ROWS], total[ROWS], sums[ROWS][PER_LANE];
  #pragma unroll
  for (int r = 0; r < ROWS; ++r) {
    peak[r] = HIDDEN, total[r] = 0.0f;
    #pragma unroll
    for (int c = 0; c < PER_LANE; ++c) sums[r][c] = 0.0f;
  }

  for (int start = 0; start < end; start += TILE) {
    __syncthreads();
    for (int i = threadIdx.x; i < TILE * SIZE; i += WARPS * 32) {
      const index_t key = start + i / SIZE, d = i % SIZE;
      tile[i / SIZE][d] = key < KEYS ? $load_key : 0.0f;
    }
    __syncthreads();

    // Each lane scores one key against the warp's queries.
    float scores[ROWS] = {};
    #pragma unroll 8
    for (int d = 0; d < SIZE; ++d) {
      #pragma unroll
      for (int r = 0; r < ROWS; ++r) scores[r] += scaled[warp][d][r] * tile[lane][d];
    }
    #pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      const index_t query = first + r, key = start + lane;
      const bool is_seen = query < QUERIES && key < KEYS && (!CAUSAL || key <= query);
      const float score = is_seen ? $masked_score : HIDDEN;
      const float highest = across_warp<32>(
          score > peak[r] ? score : peak[r], [](float a, float b) { return a > b ? a : b; });
      const float shift = highest == HIDDEN ? 0.0f : highest;
      const float weight = exp(score - shift), fade = exp(peak[r] - shift);
      weights[warp][lane][r] = weight;
      peak[r] = highest, total[r] = total[r] * fade + weight;
      #pragma unroll
      for (int c = 0; c < PER_LANE; ++c) sums[r][c] *= fade;
    }

    __syncthreads();
    for (int i = threadIdx.x; i < TILE * WIDTH; i += WARPS * 32) {
      const index_t key = start + i / WIDTH, d = i % WIDTH;
      tile[i / WIDTH][d] = key < KEYS ? $load_value : 0.0f;
    }
    __syncthreads();

    // Each lane sums its own columns of the values.
    #pragma unroll 8
    for (int j = 0; j < TILE; ++j) {
      #pragma unroll
      for (int c = 0; c < PER_LANE; ++c) {
        const float value = lane + 32 * c < WIDTH ? tile[j][lane + 32 * c] : 0.0f;
        #pragma unroll
        for (int r = 0; r < ROWS; ++r) sums[r][c] += weights[warp][j][r] * value;
      }
    }
  }

  #pragma unroll
  for (int r = 0; r < ROWS; ++r) {
    // The total is at least 1, unless the query sees no key. Then it gets zeros.
    const float sum = across_warp<32>(total[r], [](float a, float b) { return a + b; });
    const float factor = 1.0f / (sum < 1.0f ? 1.0f : sum);
    #pragma unroll
    for (int c = 0; c < PER_LANE; ++c) {
      const index_t query = first + r, d = lane + 32 * c;
      if (query < QUERIES && d < WIDTH) $result = $narrowed;
    }
  }
}
