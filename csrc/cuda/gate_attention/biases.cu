// Packs the biases as biases.cuh describes.
#include "cuda/gate_attention/biases.cuh"

#include "cuda/gate_attention/shapes.cuh"

namespace fusedops::gate_attention {
namespace {

constexpr int kPatchSize = kPatchSide * kPatchSide;

template <class A>
__device__ __forceinline__ A bias_at(const Bias& bias, int64_t index) {
  if (bias.is_boolean) {
    return static_cast<const uint8_t*>(bias.data)[index] ? A(0) : A(-INFINITY);
  }
  switch (bias.dtype) {
    case DType::kFloat64:
      return A(static_cast<const double*>(bias.data)[index]);
    case DType::kFloat32:
      return static_cast<const float*>(bias.data)[index];
    case DType::kBFloat16:
      return widen(static_cast<const BFloat16*>(bias.data)[index]);
    default:
      return widen(static_cast<const Float16*>(bias.data)[index]);
  }
}

// A finite bias must stay finite in bits: a row that the lowest number hides is uniform, and one that -inf hides is 0.
template <class A>
__device__ __forceinline__ A within_range(A bias) {
  constexpr A kLimit = kLargest<A> / 3 * 2;
  return fabs(bias) > kLimit && fabs(bias) <= kLargest<A> ? copysign(kLimit, bias) : bias;
}

// A warp packs kWarpSize keys of one line.
template <class A>
__global__ void __launch_bounds__(kThreads)
    key_bias_kernel(const __grid_constant__ Attention attention, int64_t heads, int64_t padded_keys, A* packed) {
  const int64_t pieces = ceil_div(padded_keys, kWarpSize);
  const int64_t piece = int64_t{blockIdx.x} * kWarps + warp_index();
  const int64_t line = piece / pieces;
  const int64_t key = piece % pieces * kWarpSize + lane_index();
  if (line >= attention.rows * heads || key >= padded_keys) {
    return;
  }
  A sum = key < attention.keys ? A(0) : A(-INFINITY);
  for (int index = 0; index < attention.bias_count && key < attention.keys; ++index) {
    const Bias& bias = attention.biases[index];
    if (bias.strides.query == 0) {
      sum += bias_at<A>(bias, attention.offset(bias.strides, line / heads, line % heads) + key * bias.strides.key);
    }
  }
  packed[line * padded_keys + key] = within_range(sum) * A(kLog2E);
}

// A packed pair bias is [slices, down, across] patches, with a slice for each row and head that has its own values.
struct Patches {
  Rows rows;
  int64_t slices;
  int64_t down;
  int64_t across;
  Bias packed;

  int64_t bytes() const { return slices * down * across * kPatchSize * size_of(packed.dtype); }
};

Patches plan_patches(const Attention& attention, const Bias& bias, Rows rows) {
  const bool by_query = rows == Rows::kQueries;
  const auto count = [](int64_t length, int multiple) { return round_up(length, multiple) / kPatchSide; };
  const int64_t queries = count(attention.queries, by_query ? kPatchSide : kLongestStep);
  const int64_t keys = bias.strides.key == 0 ? 1 : count(attention.keys, by_query ? kLongestStep : kPatchSide);
  const bool fits = bias.is_boolean || bias.dtype == attention.dtype;

  Patches patches = {rows, 1, by_query ? queries : keys, by_query ? keys : queries, {}};
  patches.packed.dtype = fits ? attention.dtype : acc_dtype(attention.dtype);
  Strides& strides = patches.packed.strides;
  strides.query = by_query ? keys * kPatchSize : kPatchSize;
  strides.key = bias.strides.key == 0 ? 0 : by_query ? kPatchSize : queries * kPatchSize;
  const auto add_axis = [&](int64_t given_stride, int64_t size, int64_t& stride) {
    stride = given_stride == 0 ? 0 : patches.slices * queries * keys * kPatchSize;
    patches.slices *= given_stride == 0 ? 1 : size;
  };
  add_axis(bias.strides.head, attention.heads, strides.head);
  for (int axis = attention.batch_axes - 1; axis >= 0; --axis) {
    add_axis(bias.strides.batch[axis], attention.batch_sizes[axis], strides.batch[axis]);
  }
  return patches;
}

// A warp packs one patch, and a block's patches lie in one slice.
template <class S>
__global__ void __launch_bounds__(kThreads)
    pair_bias_kernel(const __grid_constant__ Attention attention, int index, const __grid_constant__ Patches patches) {
  const Bias& bias = attention.biases[index];
  const int64_t count = patches.down * patches.across;
  const unsigned blocks = ceil_div(count, kWarps);
  const unsigned slice = blockIdx.x / blocks;
  const int64_t patch = int64_t{blockIdx.x % blocks} * kWarps + warp_index();
  if (patch >= count) {
    return;
  }
  int64_t source = 0;
  unsigned rest = slice;
  const auto take_axis = [&](int64_t stride, unsigned size) {
    if (stride != 0) {
      source += rest % size * stride;
      rest /= size;
    }
  };
  take_axis(bias.strides.head, attention.heads);
  for (int axis = attention.batch_axes - 1; axis >= 0; --axis) {
    take_axis(bias.strides.batch[axis], attention.batch_sizes[axis]);
  }

  const int64_t top = patch / patches.across * kPatchSide;
  const int64_t left = patch % patches.across * kPatchSide;
  Acc<S> values[kPatchShare];
  unrolled<kPatchShare>([&](int place) {
    const int64_t row = top + accumulator_row(place % 4);
    const int64_t col = left + place / 4 * 8 + accumulator_column(place);
    const int64_t query = patches.rows == Rows::kQueries ? row : col;
    const int64_t key = patches.rows == Rows::kQueries ? col : row;
    const bool exists = query < attention.queries && key < attention.keys;
    values[place] = exists ? bias_at<Acc<S>>(bias, source + query * bias.strides.query + key * bias.strides.key) : 0;
  });
  unrolled<kPatchShare>([&](int place) { values[place] = within_range(values[place]); });
  S* const packed = static_cast<S*>(const_cast<void*>(patches.packed.data));
  store(packed + (slice * count + patch) * kPatchSize + lane_index() * kPatchShare, values);
}

// Calls body(index, patches) for each bias that varies with the query.
template <class Body>
void for_each_pair_bias(const Attention& attention, Rows rows, Body body) {
  for (int index = 0; index < attention.bias_count; ++index) {
    if (attention.biases[index].strides.query != 0) {
      body(index, plan_patches(attention, attention.biases[index], rows));
    }
  }
}

Scores unpacked_scores(const Attention& attention) {
  Scores scores = {attention, nullptr, 1, int(round_up(attention.keys, kLineMultiple))};
  scores.bias_count = 0;
  for (int index = 0; index < attention.bias_count; ++index) {
    const Strides& strides = attention.biases[index].strides;
    if (strides.query == 0 && strides.head != 0) {
      scores.key_bias_heads = attention.heads;
    }
  }
  return scores;
}

}  // namespace

int64_t packed_bytes(const Attention& attention, Rows rows) {
  const Scores scores = unpacked_scores(attention);
  int64_t bytes = scores.rows * scores.key_bias_heads * scores.padded_keys * size_of(acc_dtype(scores.dtype));
  for_each_pair_bias(attention, rows, [&](int, const Patches& patches) { bytes += patches.bytes(); });
  return bytes;
}

Scores pack_biases(const Attention& attention, Rows rows, void* memory, void* stream) {
  Scores scores = unpacked_scores(attention);
  char* unused = static_cast<char*>(memory);
  for_each_pair_bias(attention, rows, [&](int index, Patches patches) {
    patches.packed.data = unused;
    unused += patches.bytes();
    scores.biases[scores.bias_count++] = patches.packed;
    if (attention.first_row == 0) {
      const Grid grid = {patches.slices * ceil_div(patches.down * patches.across, kWarps)};
      dispatch_dtype(patches.packed.dtype, [&](auto element) {
        launch({"gate_attention's pair bias", grid, kThreads, 0, stream}, pair_bias_kernel<decltype(element)>,
               attention, index, patches);
      });
    }
  });
  scores.key_bias = unused;
  dispatch_acc(attention.dtype, [&](auto zero) {
    using A = decltype(zero);
    const int64_t pieces = scores.rows * scores.key_bias_heads * ceil_div(scores.padded_keys, kWarpSize);
    launch({"gate_attention's key bias", {ceil_div(pieces, kWarps)}, kThreads, 0, stream}, key_bias_kernel<A>,
           attention, scores.key_bias_heads, scores.padded_keys, reinterpret_cast<A*>(unused));
  });
  return scores;
}

}  // namespace fusedops::gate_attention
