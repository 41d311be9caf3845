// The examples of docs/fast_kernels.md, and what they leave out of <fusedops/cpu.h>.
#include "../../../examples/fast_kernels/linear_silu.cpp"
#include "../../../examples/fast_kernels/softmax.cpp"

Tensor column_roots(const Tensor& x) {
  const int64_t cols = x.size(1);
  Tensor out = fusedops::allocate(x, {cols});
  const int workers = cpu::thread_count();
  const cpu::ColumnSums<float> sums(Matrix::of(out.mutable_data_ptr<c10::Half>(), 1, cols, cols), workers);
  cpu::parallel_workers(workers, [&](int worker) {
    const cpu::Range mine = cpu::share(x.size(0), worker, workers);
    for (int64_t row = mine.begin; row < mine.end; ++row) {
      cpu::for_each_vector<float>(cols, [&](int64_t col, auto count) {
        sums.add(worker, cpu::sqrt(cpu::load(x.const_data_ptr<c10::Half>() + row * cols + col, count)), col);
      });
    }
  });
  sums.finish();
  return out;
}

Tensor exponential(const Tensor& x) {
  Tensor out = fusedops::allocate(x);
  cpu::for_each_vector<float>(x.numel(), [&](int64_t at, auto count) {
    cpu::store(out.mutable_data_ptr<float>() + at, cpu::exp(cpu::load(x.const_data_ptr<float>() + at, count)), count);
  });
  return out;
}

// Returns the draws, and those of the scalar definition.
Tensor draws(const Tensor& like, int64_t col, int64_t count) {
  Tensor out = fusedops::allocate(like, {2, count}, fusedops::ScalarType::Short);
  auto* data = static_cast<uint16_t*>(out.data_ptr());
  cpu::random_bits(0x123456789AB, 7, col, count, data);
  for (int64_t index = 0; index < count; ++index) {
    data[count + index] = fusedops::dropout_draws(0x123456789AB, 7, (col + index) / 8)[(col + index) % 8];
  }
  return out;
}

Tensor misshapen_product(const Tensor& x) {
  const Matrix wide = Matrix::of(x.const_data_ptr<float>(), 2, 3, 3);
  cpu::gemm(wide, wide, wide);
  return fusedops::allocate(x);
}

// start + a^T @ b
Tensor add_weight_gradient(const Tensor& a, const Tensor& b, const Tensor& start) {
  Tensor out = torch::stable::clone(start);
  FUSEDOPS_DISPATCH((double, float, c10::BFloat16), a.scalar_type(), "add_weight_gradient", [&] {
    const auto view = [](const Tensor& t) {
      return Matrix::of(t.const_data_ptr<scalar_t>(), t.size(0), t.size(1), t.size(1));
    };
    cpu::gemm(view(a).transposed(), view(b), view(out), {/*accumulate=*/true});
  });
  return out;
}

Tensor scratch_address(const Tensor& x) {
  const cpu::Scratch<char> memory(64);
  return torch::stable::fill_(fusedops::allocate(x), double(reinterpret_cast<uintptr_t>(memory.data())));
}

// Fills a temporary of `count` elements for each of x's rows and columns.
Tensor fill_scratch(const Tensor& x, int64_t count) {
  const cpu::Scratch<double> each(count);
  const int64_t size = fusedops::checked_product({x.size(0), x.size(1), count});
  const cpu::Scratch<double> all(size);
  std::fill_n(each.data(), count, 1.0);
  std::fill_n(all.data(), size, 1.0);
  return torch::stable::fill_(fusedops::allocate(x, {}), double(size));
}

// start + x @ weight^T + bias, to which the epilogue adds each element's row less its column.
Tensor packed_product(const Tensor& x, const Tensor& weight, const Tensor& bias, const Tensor& start,
                      const std::string& name) {
  Tensor out = torch::stable::clone(start);
  FUSEDOPS_DISPATCH((float, c10::BFloat16), x.scalar_type(), "packed_product", [&] {
    const auto view = [](const Tensor& t) {
      return Matrix::of(t.const_data_ptr<scalar_t>(), t.size(0), t.size(1), t.stride(0), t.stride(1));
    };
    const auto add_place = [](const cpu::Strip& strip) {
      for (int64_t row = 0; row < strip.sums.rows; ++row) {
        for (int64_t col = 0; col < strip.sums.cols; ++col) {
          *strip.sums.at<float>(row, col) += float(strip.row + row - strip.col - col);
        }
      }
    };
    const cpu::WeightFormat& format = cpu::weight_format(name);
    const cpu::Scratch<char> memory(cpu::packed_bytes(format, weight.size(0), weight.size(1)) + 4);
    const cpu::PackedWeight packed = cpu::pack_weight(format, view(weight), memory.data() + 4);
    const Matrix row = Matrix::of(bias.const_data_ptr<scalar_t>(), 1, bias.size(0), bias.size(0));
    cpu::gemm(view(x), packed, view(out), {/*accumulate=*/true, row, add_place});
  });
  return out;
}

FUSEDOPS_OP(fill_scratch)
    .Inputs({"x: [R, C]"})
    .Outputs({"out: []"})
    .Attrs({"count: int64_t"})
    .Strided({"x"})
    .Cpu<fill_scratch>();
FUSEDOPS_OP(column_roots).Inputs({"x: float16[R, C]"}).Outputs({"out: float16[C]"}).Cpu<column_roots>();
FUSEDOPS_OP(exponential).Inputs({"x: float32[N]"}).Outputs({"out: float32[N]"}).Cpu<exponential>();
FUSEDOPS_OP(draws)
    .Inputs({"like"})
    .Outputs({"out: int16[2, count]"})
    .Attrs({"col: int64_t", "count: int64_t"})
    .Cpu<draws>();
FUSEDOPS_OP(misshapen_product).Inputs({"x: float32[6]"}).Outputs({"out: float32[6]"}).Cpu<misshapen_product>();
FUSEDOPS_OP(add_weight_gradient)
    .Inputs({"a: [K, M]", "b: [K, N]", "start: [M, N]"})
    .Outputs({"out: [M, N]"})
    .Cpu<add_weight_gradient>();
FUSEDOPS_OP(scratch_address).Inputs({"x: float64[]"}).Outputs({"out: float64[]"}).Cpu<scratch_address>();
FUSEDOPS_OP(packed_product)
    .Inputs({"x: [R, K]", "weight: [N, K]", "bias: [N]", "start: [R, N]"})
    .Outputs({"out: [R, N]"})
    .Attrs({"format: std::string"})
    .Strided({"x", "weight"})
    .Cpu<packed_product>();
