// ResNet-20's stem and blocks at 32 px, forward and backward, for a processor with AVX2.
// Maps are bfloat16 in NHWC. Weights, statistics and all arithmetic are float32. fused.py calls these.
// Convolutions of stride 1 are Winograd's F(8 x 8, 3 x 3), which errs far less than bfloat16 rounds.

#include <immintrin.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <vector>

#include "xla/ffi/api/ffi.h"

#define UNROLLED _Pragma("GCC unroll 16")
#define INLINE inline __attribute__((always_inline))
#define INLINED __attribute__((always_inline))

namespace {

namespace ffi = xla::ffi;
using Half = uint16_t;
using Eight = __m256;

// Sixteen channels. Splitting them into even and odd ones is the cheapest way to widen bfloat16,
// so every float32 array in this file has its channels in the order of `inner`.
struct Lanes {
  Eight even, odd;
};
constexpr int inner(int channel) { return channel / 16 * 16 + channel % 2 * 8 + channel % 16 / 2; }

INLINE Lanes operator+(Lanes a, Lanes b) { return {a.even + b.even, a.odd + b.odd}; }
INLINE Lanes operator*(Lanes a, Lanes b) { return {a.even * b.even, a.odd * b.odd}; }
INLINE Eight eight(const float* at) { return _mm256_loadu_ps(at); }
INLINE Lanes load(const float* at) { return {eight(at), eight(at + 8)}; }
INLINE Lanes load(const Half* at) {
  const __m256i bits = _mm256_loadu_si256((const __m256i*)at);
  return {(Eight)_mm256_slli_epi32(bits, 16), (Eight)(bits & _mm256_set1_epi32(0xffff0000))};
}
INLINE void store(float* at, Eight v) { _mm256_storeu_ps(at, v); }
INLINE void store(float* at, Lanes v) { store(at, v.even), store(at + 8, v.odd); }
INLINE void store(Half* at, Lanes v) {
  const __m256i half = _mm256_set1_epi32(0x8000);
  const __m256i even = _mm256_add_epi32((__m256i)v.even, half), odd = _mm256_add_epi32((__m256i)v.odd, half);
  _mm256_storeu_si256((__m256i*)at, _mm256_blend_epi16(_mm256_srli_epi32(even, 16), odd, 0xaa));
}
INLINE void add(float* at, Lanes v) { store(at, load(at) + v); }
INLINE Lanes relu(Lanes v) { return {_mm256_max_ps(Eight{}, v.even), _mm256_max_ps(Eight{}, v.odd)}; }
INLINE Eight where_positive(Eight test, Eight v) { return _mm256_and_ps(_mm256_cmp_ps(test, Eight{}, _CMP_GT_OQ), v); }
INLINE Lanes where_positive(Lanes test, Lanes v) { return {where_positive(test.even, v.even), where_positive(test.odd, v.odd)}; }

struct Floats {
  float* data;
  explicit Floats(size_t count, bool zeros = true) : data((float*)std::aligned_alloc(64, (count / 16 + 1) * 64)) {
    if (zeros) std::fill_n(data, count, 0);
  }
  Floats(const Floats&) = delete;
  ~Floats() { std::free(data); }
};

// Each thread's share of a sum, which it adds to `total` when it leaves.
struct Share : Floats {
  float* total;
  int count;
  Share(float* total, int count) : Floats(count), total(total), count(count) {}
  ~Share() {
#pragma omp critical
    for (int i = 0; i < count; i++) total[i] += data[i];
  }
};

// One image with a margin of zeros.
template <int Side, int C>
struct Padded : Floats {
  static constexpr int kPitch = (Side + 2) * C, kSize = (Side + 2) * kPitch;
  Padded() : Floats(kSize) {}
  float* at(int row, int column) const { return data + row * kPitch + column * C; }
  template <class Visit>
  INLINE void each(Visit visit) {  // With the place in an unpadded image, and the channel.
    for (int r = 0; r < Side; r++)
      for (int c = 0; c < Side; c++)
        UNROLLED for (int g = 0; g < C; g += 16) visit(at(r + 1, c + 1) + g, (r * Side + c) * C + g, g);
  }
};

// `R` rows and 16 columns of c = a b, where a's entry (i, k) is at i * Down + k * Along.
template <int R, int K, int Down, int Along, int PitchB, int PitchC, bool Adds>
INLINE void strip(const float* a, const float* b, float* c) {
  Lanes sums[R];
  UNROLLED for (int i = 0; i < R; i++) sums[i] = Adds ? load(c + i * PitchC) : Lanes{};
  _Pragma("GCC unroll 4") for (int k = 0; k < K; k++, a += Along, b += PitchB) {
    const Lanes row = load(b);
    UNROLLED for (int i = 0; i < R; i++) {
      const Eight one = _mm256_broadcast_ss(a + i * Down);
      asm("vfmadd231ps %2, %3, %0; vfmadd231ps %2, %4, %1"
          : "+&x"(sums[i].even), "+&x"(sums[i].odd) : "x"(one), "x"(row.even), "x"(row.odd));
    }
  }
  UNROLLED for (int i = 0; i < R; i++) store(c + i * PitchC, sums[i]);
}

template <int Rows, int Columns, int K, int Down, int Along, int PitchB, int PitchC, bool Adds>
__attribute__((noinline)) void product(const float* a, const float* b, float* c) {
  constexpr int fives = Rows < 20 && Rows % 6 == 4 ? 2 : (6 - Rows % 6) % 6, sixes = (Rows - 5 * fives) / 6;
  static_assert(6 * sixes + 5 * fives == Rows && sixes >= 0);
  _Pragma("GCC unroll 1") for (int g = 0; g < Columns; g += 16) {
    _Pragma("GCC unroll 1") for (int i = 0; i < 6 * sixes; i += 6)
      strip<6, K, Down, Along, PitchB, PitchC, Adds>(a + i * Down, b + g, c + i * PitchC + g);
    _Pragma("GCC unroll 1") for (int i = 6 * sixes; i < Rows; i += 5)
      strip<5, K, Down, Along, PitchB, PitchC, Adds>(a + i * Down, b + g, c + i * PitchC + g);
  }
}

// Winograd's algorithm at the points 0, four pairs of opposite sign, and infinity.
constexpr int M = 8, N = 10;
constexpr double kPoints[] = {1, 2, 0.5, 0.75};
constexpr double raised(double x, int n) { return n ? x * raised(x, n - 1) : 1; }
struct Tables {
  float without[5][5] = {};  // In y, the product of y - point^2 over the points but one, then over all.
  float powers[4][M] = {}, kernel[N][3] = {};
  constexpr Tables() {
    for (int skipped = 0; skipped < 5; skipped++) {
      double terms[5] = {1}, value = 1;
      for (int j = 0; j < 4; j++) {
        if (j == skipped) continue;
        for (int n = 4; n >= 0; n--) terms[n] = (n ? terms[n - 1] : 0) - terms[n] * raised(kPoints[j], 2);
        if (skipped < 4) value *= raised(kPoints[skipped], 2) - raised(kPoints[j], 2);
      }
      for (int n = 0; n < 5; n++) without[skipped][n] = terms[n];
      if (skipped == 4) break;
      const double point = kPoints[skipped], scale = 2 * point * point * value;
      for (int n = 0; n < M; n++) powers[skipped][n] = raised(point, n);
      for (int n = 0; n < 3; n++)
        kernel[1 + 2 * skipped][n] = raised(point, n) / scale, kernel[2 + 2 * skipped][n] = raised(-point, n) / scale;
    }
    kernel[0][0] = 1 / without[4][0], kernel[N - 1][2] = 1;
  }
};
constexpr Tables kTables;

// Each of these transforms `Lines` lines, whose entries and starts lie at the given distances.
template <int Lines, int Step, int Next, int ToStep, int ToNext>
INLINE void spread_inputs(const float* from, float* to) {  // B^T
  _Pragma("GCC unroll 1") for (int line = 0; line < Lines; line++, from += Next, to += ToNext) {
    Eight d[N];
    UNROLLED for (int n = 0; n < N; n++) d[n] = eight(from + n * Step);
    UNROLLED for (int end = 0; end < 2; end++) {
      Eight sum = d[8 + end];
      UNROLLED for (int n = 0; n < 4; n++) sum += kTables.without[4][n] * d[2 * n + end];
      store(to + end * (N - 1) * ToStep, sum);
    }
    UNROLLED for (int j = 0; j < 4; j++) {
      Eight even = d[8], odd = d[7];
      UNROLLED for (int n = 0; n < 3; n++)
        even += kTables.without[j][n] * d[2 * n + 2], odd += kTables.without[j][n] * d[2 * n + 1];
      odd *= kTables.powers[j][1];
      asm("" : "+x"(odd));  // Adders are free where multipliers are not.
      store(to + (1 + 2 * j) * ToStep, even + odd), store(to + (2 + 2 * j) * ToStep, even - odd);
    }
  }
}

template <int Lines, int Step, int Next, int ToStep, int ToNext>
INLINE void spread_outputs(const float* from, float* to) {  // A
  _Pragma("GCC unroll 1") for (int line = 0; line < Lines; line++, from += Next, to += ToNext) {
    Eight d[M];
    UNROLLED for (int n = 0; n < M; n++) d[n] = eight(from + n * Step);
    store(to, d[0]), store(to + (N - 1) * ToStep, d[M - 1]);
    UNROLLED for (int j = 0; j < 4; j++) {
      Eight even = d[0], odd = kTables.powers[j][1] * d[1];
      UNROLLED for (int n = 2; n < M; n += 2) even += kTables.powers[j][n] * d[n], odd += kTables.powers[j][n + 1] * d[n + 1];
      store(to + (1 + 2 * j) * ToStep, even + odd), store(to + (2 + 2 * j) * ToStep, even - odd);
    }
  }
}

template <int Lines, int Step, int Next, int ToStep, int ToNext>
INLINE void gather_outputs(const float* from, float* to) {  // A^T
  _Pragma("GCC unroll 1") for (int line = 0; line < Lines; line++, from += Next, to += ToNext) {
    Eight pairs[2][4];
    UNROLLED for (int j = 0; j < 4; j++) {
      const Eight plus = eight(from + (1 + 2 * j) * Step), minus = eight(from + (2 + 2 * j) * Step);
      pairs[0][j] = plus + minus, pairs[1][j] = plus - minus;
    }
    UNROLLED for (int n = 0; n < M; n++) {
      Eight sum = pairs[n % 2][0];
      UNROLLED for (int j = 1; j < 4; j++) sum += kTables.powers[j][n] * pairs[n % 2][j];
      if (n == 0 || n == M - 1) sum += eight(from + (n ? N - 1 : 0) * Step);
      store(to + n * ToStep, sum);
    }
  }
}

// A kernel as [tap][input][output] in the inner order. `reversed` gives the one that carries slopes back.
template <int In, int Out>
struct Kernel : Floats {
  int taps;
  bool reversed;
  Kernel(int taps, bool reversed, const float* from = nullptr) : Floats(taps * In * Out), taps(taps), reversed(reversed) {
    if (from) each([&](int outer, int own) { data[own] = from[outer]; });
  }
  void write(float* to) const { each([&](int outer, int own) { to[outer] = data[own]; }); }
  template <class Visit>
  void each(Visit visit) const {
    for (int t = 0; t < taps; t++)
      for (int i = 0; i < In; i++) {
        const int outer = (t * In + i) * Out, row = In < 16 ? i : inner(i);
        const int own = reversed ? (taps - 1 - t) * In * Out + row : (t * In + row) * Out, step = reversed ? In : 1;
        for (int g = 0; g < Out; g += 16)
          UNROLLED for (int o = 0; o < 16; o++) visit(outer + g + o, own + (g + inner(o)) * step);
      }
  }
};

// G k G^T, or with `Back` the transpose of that map, for each of C x C kernels.
template <int C, bool Back>
void transform_kernels(const float* from, float* to) {
  constexpr int A = Back ? N : 3, B = Back ? 3 : N, W = C * C, P = W + 16, from_pitch = Back ? P : W, to_pitch = Back ? W : P;
  const auto entry = [](int b, int a) INLINED { return Back ? kTables.kernel[a][b] : kTables.kernel[b][a]; };
  const auto line = [&](const float* in, int step, float* out, int out_step, int width) INLINED {
    for (int g = 0; g < width; g += 8)
      UNROLLED for (int b = 0; b < B; b++) {
        Eight sum{};
        UNROLLED for (int a = 0; a < A; a++) sum += entry(b, a) * eight(in + a * step + g);
        store(out + b * out_step + g, sum);
      }
  };
  constexpr int R = 256;
  alignas(64) float between[A * B * R];
  for (int g = 0; g < W; g += R) {
    for (int a = 0; a < A; a++) line(from + a * A * from_pitch + g, from_pitch, between + a * B * R, R, R);
    for (int b = 0; b < B; b++) line(between + b * R, B * R, to + b * to_pitch + g, B * to_pitch, R);
  }
}

// Hands `take` the convolution of `source`. If `Learns`, it also gives the gradient, in the kernel,
// of that convolution's product with `other`. All three get a place in the batch and a channel,
// and read or write the `maps` there.
template <int C, int Side, bool Learns, class Source, class Other, class Take>
void convolve(int images, const Kernel<C, C>& kernel, Source source, Other other, Take take, float* gradient,
              std::initializer_list<const Half*> maps) {
  constexpr int across = Side / M, tiles = across * across, size = Side * Side * C;
  constexpr int T = C == 64 ? 32 : 16, group = T / tiles;
  constexpr int pitch = (N * N + 1) * C + (C == 16 ? 0 : 16), W = C * C + 16, row = Padded<Side, C>::kPitch;
  Floats weights(N * N * W, false), slopes(Learns * N * N * W);
  transform_kernels<C, false>(kernel.data, weights.data);
#pragma omp parallel firstprivate(take)
  {
    Padded<Side, C> padded;
    Floats inputs(T * pitch, false), others(Learns * T * pitch, false);
    Share own(slopes.data, Learns * N * N * W);
    alignas(64) float between[N * N * 16], tile[M * M * C];
#pragma omp for schedule(dynamic) nowait
    for (long first = 0; first < images; first += group) {
      const int count = std::min<int>(group, images - first) * tiles;
      const auto corner = [&](int t) INLINED { return (first + t / tiles) * size + (t % tiles / across * Side + t % across) * M * C; };
      const auto each = [&](int t, auto visit) INLINED {
        for (long r = 0, start = corner(t); r < M; r++, start += Side * C)
          for (int c = 0; c < M * C; c += C)
            UNROLLED for (int g = 0; g < C; g += 16) visit(tile + r * M * C + c + g, start + c + g, g);
      };
      for (int t = 0; t < count; t++) {
        if (const long start = corner(t); t % tiles == 0)
          padded.each([&](float* to, int at, int g) INLINED { store(to, source(start + at, g)); });
        const float* from = padded.at(t % tiles / across * M, t % across * M);
        for (int g = 0; g < C; g += 8) {
          spread_inputs<N, row, C, N * 8, 8>(from + g, between);
          spread_inputs<N, 8, N * 8, C, N * C>(between, inputs.data + t * pitch + C + g);
        }
        if constexpr (Learns) {
          each(t, [&](float* to, long at, int g) INLINED { store(to, other(at, g)); });
          for (int g = 0; g < C; g += 8) {
            spread_outputs<M, M * C, C, M * 8, 8>(tile + g, between);
            spread_outputs<N, 8, M * 8, C, N * C>(between, others.data + t * pitch + g);
          }
        }
      }
      std::fill_n(inputs.data + count * pitch, (T - count) * pitch, 0);
      if (Learns) std::fill_n(others.data + count * pitch, (T - count) * pitch, 0);
      for (int p = 0; p < N * N; p++) {  // Each result takes the place of the previous input.
        const float* spread = inputs.data + (p + 1) * C;
        constexpr int lines = group * size / 32 / (N * N) + 1;
        for (const Half* map : maps)
          for (int i = 0; i < lines; i++) __builtin_prefetch(map + (first + group) * size + (p * lines + i) * 32, 0, 2);
        if constexpr (Learns) product<C, C, T, 1, pitch, pitch, C, true>(spread, others.data + p * C, own.data + p * W);
        product<T, C, C, pitch, 1, C, pitch, false>(spread, weights.data + p * W, inputs.data + p * C);
      }
      for (int t = 0; t < count; t++) {
        for (int g = 0; g < C; g += 8) {
          gather_outputs<N, C, N * C, 8, M * 8>(inputs.data + t * pitch + g, between);
          gather_outputs<M, M * 8, 8, M * C, C>(between, tile + g);
        }
        auto taking = take.begin();
        each(t, [&](float* from, long at, int g) INLINED { take(taking, at, g, load(from)); });
        take.end(taking);
      }
    }
  }
  if constexpr (Learns) {
    Kernel<C, C> result(9, true);
    transform_kernels<C, true>(slopes.data, result.data);
    result.write(gradient);
  }
}

// Sums of `a` and of `a * b` over a few pixels, which keeps the rounding error small.
template <int C>
struct Moments {
  Lanes plain[C / 16] = {}, products[C / 16] = {};
  INLINE void note(int g, Lanes a, Lanes b) { plain[g / 16] = plain[g / 16] + a, products[g / 16] = products[g / 16] + a * b; }
  INLINE void add_to(float* sums) {
    UNROLLED for (int v = 0; v < C / 16; v++) add(sums + 16 * v, plain[v]), add(sums + C + 16 * v, products[v]);
  }
};

// A taker of results that notes moments. Each thread has a copy, with its own share of the sums.
template <int C, class Take>
struct Noting {
  Take take;
  Share share;
  Noting(float* sums, Take take) : take(take), share(sums, sums ? 2 * C : 0) {}
  Noting(const Noting& one) : Noting(one.share.total, one.take) {}
  INLINE Moments<C> begin() { return {}; }
  INLINE void operator()(Moments<C>& moments, long at, int g, Lanes v) { take(moments, at, g, v); }
  INLINE void end(Moments<C>& moments) { if (share.total) moments.add_to(share.data); }
};
template <int C, class Take>
Noting<C, Take> noting(float* sums, Take take) { return {sums, take}; }

// The stem and the layers of stride 2, as products with the windows of `P` pixels at a time.
template <int In, int Side>
struct Windows {
  static constexpr int S = In == 4 ? 1 : 2, P = 32, K = 9 * In, size = Side * Side * S * S * In;
  Padded<Side * S, In> image;
  Floats rows{P * K};
  void read(const Half* x) {
    if constexpr (In == 4) {
      for (int r = 0; r < Side; r++)
        for (int i = 0; i < Side * In; i += 8)
          store(image.at(r + 1, 1) + i, (Eight)_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)(x + r * Side * In + i))), 16));
    } else {
      image.each([&](float* to, int at, int) INLINED { store(to, load(x + at)); });
    }
  }
  template <class Visit>
  INLINE void each(const Padded<Side * S, In>& padded, int first, Visit visit) {
    for (int p = 0; p < P; p++)
      UNROLLED for (int r = 0; r < 3; r++) visit(rows.data + p * K + r * 3 * In, padded.at((first + p) / Side * S + r, (first + p) % Side * S));
  }
  void cut(int first) {
    each(image, first, [](float* window, const float* pixels) INLINED {
      if constexpr (In == 4) std::memcpy(window, pixels, 3 * In * sizeof(float));
      else UNROLLED for (int g = 0; g < 3 * In; g += 16) store(window + g, load(pixels + g));
    });
  }
};

// Batch norm. Its `rows` are the scale, the bias, the mean and the variance, in the outer order.
template <int C>
struct Norm {
  alignas(64) float gain[C], shift[C], of_y[C], constant[C];
  float* rows;
  explicit Norm(float* rows) : rows(rows) { settle(); }
  float precision(int c) const { return 1 / std::sqrt(rows[3 * C + c] + 1e-5f); }
  void settle() {
    for (int c = 0; c < C; c++)
      gain[inner(c)] = rows[c] * precision(c), shift[inner(c)] = rows[C + c] - rows[2 * C + c] * gain[inner(c)];
  }
  void measure(const float* sums, float count) {
    for (int c = 0; c < C; c++) {
      const float mean = rows[2 * C + c] = sums[inner(c)] / count;
      rows[3 * C + c] = std::max(0.f, sums[C + inner(c)] / count - mean * mean);
    }
    settle();
  }
  // From the sums of a slope and of its product with y. `count` is 0 in inference mode.
  void differentiate(const float* sums, float count, float* gradient) {
    std::fill_n(gradient, 4 * C, 0);
    for (int c = 0; c < C; c++) {
      const int i = inner(c);
      const float mean = rows[2 * C + c];
      gradient[c] = (sums[C + i] - mean * sums[i]) * precision(c), gradient[C + c] = sums[i];
      of_y[i] = count ? -gain[i] * precision(c) * gradient[c] / count : 0;
      constant[i] = count ? -gain[i] * sums[i] / count - of_y[i] * mean : 0;
    }
  }
  INLINE Lanes forward(const Half* y, int g) const { return load(y) * load(gain + g) + load(shift + g); }
  INLINE Lanes backward(Lanes slope, const Half* y, int g) const {
    return slope * load(gain + g) + (load(y) * load(of_y + g) + load(constant + g));
  }
};

struct Buffers {
  std::vector<void*> inputs, outputs;
  int images;
  bool train;
  template <class T> T* in(int i) const { return (T*)inputs[i]; }
  template <class T> T* out(int i) const { return (T*)outputs[i]; }
};

template <int C, int Side, class Source>
void measured_convolution(int images, const float* kernel, const Half* x, Source source, Half* y, float* sums) {
  const auto keep = [=](Moments<C>& moments, long at, int g, Lanes v) INLINED { store(y + at, v), moments.note(g, v, v); };
  convolve<C, Side, false>(images, Kernel<C, C>(9, false, kernel), source, source, noting<C>(sums, keep), nullptr, {x, y});
}

// In: x, rows of the norms, kernels. Out: the result, rows as measured, each convolution's output.
// `In` of 4 is the stem, which has one layer.
template <int In, int C, int Side>
void forward(const Buffers& b) {
  constexpr bool stem = In == 4, strides = !stem && In != C;
  constexpr int size = Side * Side * C, layers = stem ? 1 : 2 + strides;
  const Half* x = b.in<Half>(0);
  Half *result = b.out<Half>(0), *y0 = b.out<Half>(2), *y1 = b.out<Half>(2 + 1 % layers), *y2 = b.out<Half>(2 + 2 % layers);
  float *rows = b.out<float>(1), sums[3][2 * C] = {}, count = b.images * Side * Side;
  std::copy_n(b.in<float>(1), layers * 4 * C, rows);
  Norm<C> first(rows), second(rows + 1 % layers * 4 * C), shortcut(rows + 2 % layers * 4 * C);
  if constexpr (In == C) {
    measured_convolution<C, Side>(b.images, b.in<float>(2), x, [=](long at, int) INLINED { return load(x + at); }, y0, sums[0]);
  } else {
    const Kernel<In, C> k1(9, false, b.in<float>(2)), ks(strides, false, b.in<float>(2 + 2 % layers));
#pragma omp parallel
    {
      Windows<In, Side> windows;
      constexpr int P = windows.P, K = windows.K;
      Share own(sums[0], 2 * C), own_shortcut(sums[2], 2 * C);
      alignas(64) float made[P * C];
      const auto keep = [&](Half* y, float* to) INLINED {
        Moments<C> moments;
        for (int pixel = 0; pixel < P * C; pixel += C)
          UNROLLED for (int g = 0; g < C; g += 16) {
            const Lanes v = load(made + pixel + g);
            store(y + pixel + g, v), moments.note(g, v, v);
          }
        moments.add_to(to);
      };
#pragma omp for schedule(dynamic, 8) nowait
      for (long n = 0; n < b.images; n++) {
        windows.read(x + n * windows.size);
        for (int p = 0; p < Side * Side; p += P) {
          windows.cut(p);
          product<P, C, K, K, 1, C, C, false>(windows.rows.data, k1.data, made);
          keep(y0 + n * size + p * C, own.data);
          if constexpr (strides) {
            product<P, C, In, K, 1, C, C, false>(windows.rows.data + 4 * In, ks.data, made);
            keep(y2 + n * size + p * C, own_shortcut.data);
          }
        }
      }
    }
  }
  if (b.train) first.measure(sums[0], count);
  if (b.train && strides) shortcut.measure(sums[2], count);
  if constexpr (!stem) {
    const auto hidden = [&first, y0](long at, int g) INLINED { return relu(first.forward(y0 + at, g)); };
    measured_convolution<C, Side>(b.images, b.in<float>(3), y0, hidden, y1, sums[1]);
    if (b.train) second.measure(sums[1], count);
  }
#pragma omp parallel for schedule(dynamic, 8) firstprivate(x, y0, y1, y2, result)
  for (long n = 0; n < b.images; n++)
    for (long pixel = n * size; pixel < (n + 1) * size; pixel += C)
      UNROLLED for (int g = 0; g < C; g += 16) {
        const long at = pixel + g;
        store(result + at, relu(stem ? first.forward(y0 + at, g)
                                     : second.forward(y1 + at, g) + (strides ? shortcut.forward(y2 + at, g) : load(x + at))));
      }
}

// In: the slope, the result, x, rows as measured, kernels, each convolution's output.
// Out: the gradients of x, of the rows and of the kernels, then room for the hidden layer's slope.
template <int In, int C, int Side>
void backward(const Buffers& b) {
  constexpr bool stem = In == 4, strides = !stem && In != C;
  constexpr int size = Side * Side * C, layers = stem ? 1 : 2 + strides;
  const Half *slope = b.in<Half>(0), *result = b.in<Half>(1), *x = b.in<Half>(2);
  const Half *y0 = b.in<Half>(4 + layers), *y1 = b.in<Half>(4 + layers + 1 % layers), *y2 = b.in<Half>(4 + layers + 2 % layers);
  float *rows = b.in<float>(3), *to_rows = b.out<float>(1), *kernel[3], *to_kernel[3];
  Half *to_x = b.out<Half>(0), *hidden = b.out<Half>(2 + layers);
  for (int i = 0; i < 3; i++) kernel[i] = b.in<float>(4 + i % layers), to_kernel[i] = b.out<float>(2 + i % layers);
  float sums[3][2 * C] = {}, count = b.train * b.images * Side * Side;
  Norm<C> first(rows), second(rows + 1 % layers * 4 * C), shortcut(rows + 2 % layers * 4 * C);
  const auto passed = [=](long at) INLINED { return where_positive(load(result + at), load(slope + at)); };
#pragma omp parallel firstprivate(passed, y1, y2)
  {
    Share own(sums[!stem], 2 * C), own_shortcut(sums[2], 2 * C);
#pragma omp for schedule(dynamic, 8) nowait
    for (long n = 0; n < b.images; n++) {
      Moments<C> main, other;
      for (long pixel = n * size; pixel < (n + 1) * size; pixel += C)
        UNROLLED for (int g = 0; g < C; g += 16) {
          const Lanes v = passed(pixel + g);
          main.note(g, v, load(y1 + pixel + g));
          if (strides) other.note(g, v, load(y2 + pixel + g));
        }
      main.add_to(own.data), other.add_to(own_shortcut.data);
    }
  }
  if constexpr (!stem) {
    second.differentiate(sums[1], count, to_rows + 4 * C);
    if (strides) shortcut.differentiate(sums[2], count, to_rows + 8 * C);
    const auto keep = [=, &first](Moments<C>& moments, long at, int g, Lanes v) INLINED {
      const Lanes before = load(y0 + at);
      v = where_positive(first.forward(y0 + at, g), v);
      store(hidden + at, v), moments.note(g, v, before);
    };
    convolve<C, Side, true>(
        b.images, Kernel<C, C>(9, true, kernel[1]),
        [=, &second](long at, int g) INLINED { return second.backward(passed(at), y1 + at, g); },
        [=, &first](long at, int g) INLINED { return relu(first.forward(y0 + at, g)); }, noting<C>(sums[0], keep), to_kernel[1],
        {result, slope, y0, y1, hidden});
  }
  first.differentiate(sums[0], count, to_rows);
  const auto to_first = [=, &first](long at, int g) INLINED { return first.backward(stem ? passed(at) : load(hidden + at), y0 + at, g); };
  if constexpr (In == C) {
    const auto keep = [=](Moments<C>&, long at, int, Lanes v) INLINED { store(to_x + at, v + passed(at)); };
    convolve<C, Side, true>(b.images, Kernel<C, C>(9, true, kernel[0]), to_first, [=](long at, int) INLINED { return load(x + at); },
                            noting<C>(nullptr, keep), to_kernel[0], {hidden, y0, x, result, slope, to_x});
  } else {
    const Kernel<In, C> k1(9 * strides, true, kernel[0]), ks(strides, true, kernel[2]), to_k1(9, false), to_ks(strides, false);
#pragma omp parallel firstprivate(passed, to_first, to_x, y2)
    {
      Windows<In, Side> windows;
      constexpr int P = windows.P, K = windows.K;
      Padded<Side * windows.S, In> to_image;
      Share gradient(to_k1.data, K * C), of_shortcut(to_ks.data, strides * In * C);
      alignas(64) float slopes[P * C], others[P * C];
#pragma omp for schedule(dynamic, 8) nowait
      for (long n = 0; n < b.images; n++) {
        windows.read(x + n * windows.size);
        for (int p = 0; p < Side * Side; p += P) {
          for (int pixel = 0; pixel < P * C; pixel += C)
            UNROLLED for (int g = 0; g < C; g += 16) {
              const long at = n * size + p * C + pixel + g;
              store(slopes + pixel + g, to_first(at, g));
              if (strides) store(others + pixel + g, shortcut.backward(passed(at), y2 + at, g));
            }
          windows.cut(p);
          float* cut = windows.rows.data;
          product<K, C, P, 1, K, C, C, true>(cut, slopes, gradient.data);
          if constexpr (strides) {  // The stem's input needs no gradient.
            product<In, C, P, 1, K, C, C, true>(cut + 4 * In, others, of_shortcut.data);
            for (int t = 0; t < 9; t++) product<P, In, C, C, 1, In, K, false>(slopes, k1.data + (8 - t) * In * C, cut + t * In);
            product<P, In, C, C, 1, In, K, true>(others, ks.data, cut + 4 * In);
            windows.each(to_image, p, [](const float* window, float* pixels) INLINED {
              UNROLLED for (int g = 0; g < 3 * In; g += 16) add(pixels + g, load(window + g));
            });
          }
        }
        if constexpr (strides)  // The margin gathers slopes too, but nothing reads it.
          to_image.each([&](float* from, int at, int) INLINED { store(to_x + n * windows.size + at, load(from)), store(from, Lanes{}); });
      }
    }
    to_k1.write(to_kernel[0]), to_ks.write(to_kernel[2]);
  }
}

ffi::Error either(ffi::RemainingArgs inputs, ffi::RemainingRets outputs, int64_t width, bool train, bool back) {
  Buffers b;
  for (size_t i = 0; i < inputs.size(); i++) b.inputs.push_back(inputs.get<ffi::AnyBuffer>(i)->untyped_data());
  for (size_t i = 0; i < outputs.size(); i++) b.outputs.push_back((*outputs.get<ffi::AnyBuffer>(i))->untyped_data());
  const auto shape = inputs.get<ffi::AnyBuffer>(back ? 2 : 0)->dimensions();
  b.images = shape[0], b.train = train;
#define CASE(In, C, Side, InSide)                                               \
  if (shape[3] == In && width == C && shape[1] == InSide && shape[2] == InSide) \
    return (back ? backward<In, C, Side> : forward<In, C, Side>)(b), ffi::Error::Success();
  CASE(4, 16, 32, 32) CASE(16, 16, 32, 32) CASE(16, 32, 16, 32)
  CASE(32, 32, 16, 16) CASE(32, 64, 8, 16) CASE(64, 64, 8, 8)
  return ffi::Error::InvalidArgument("This is not a layer of ResNet-20 at 32 px.");
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(fscil_fused, either,
                              ffi::Ffi::Bind().RemainingArgs().RemainingRets()
                                  .Attr<int64_t>("width").Attr<bool>("train").Attr<bool>("back"));
