// ResNet-20's stem and blocks at 32 px, forward and backward, for a processor with AVX512-BF16.
// Maps are bfloat16 in NHWC. Weights, statistics and all sums are float32. fused.py calls these.

#include <immintrin.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

#include "xla/ffi/api/ffi.h"

#define UNROLLED _Pragma("GCC unroll 24")
#define INLINE inline __attribute__((always_inline))

namespace {

namespace ffi = xla::ffi;
using Half = uint16_t;
using Pair = uint32_t;  // Two bfloat16 numbers that are neighbours along the summed axis.
using Lanes = __m512;

INLINE __m512i widened(const Half* at) {
  return _mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i*)at));
}
INLINE Lanes load(const Half* at) { return (Lanes)_mm512_slli_epi32(widened(at), 16); }
INLINE Lanes load(const float* at) { return _mm512_loadu_ps(at); }
INLINE void store(Half* at, Lanes v) {
  _mm256_storeu_si256((__m256i*)at, (__m256i)_mm512_cvtneps_pbh(v));
}
INLINE void add(float* at, Lanes v) { _mm512_storeu_ps(at, load(at) + v); }
template <class... T>
INLINE void fetch(long at, T*... maps) { (__builtin_prefetch(maps + at, 0, 2), ...); }
INLINE Lanes relu(Lanes v) { return _mm512_max_ps(Lanes{}, v); }
INLINE Lanes where_positive(Lanes test, Lanes v) {
  return _mm512_maskz_mov_ps(_mm512_cmp_ps_mask(test, Lanes{}, _CMP_GT_OQ), v);
}
INLINE Lanes spread(const Pair* one) { return _mm512_set1_ps(*(const float*)one); }
INLINE void dot(Lanes& sums, Lanes a, Lanes b) {
  Lanes s = sums;
  asm volatile("vdpbf16ps %2, %1, %0" : "+v"(s) : "v"(a), "v"(b));
  sums = s;
}

template <class T>
struct Zeros {
  T* data;
  explicit Zeros(size_t count) {
    const size_t bytes = (count * sizeof(T) / 64 + 1) * 64;
    data = (T*)std::memset(std::aligned_alloc(64, bytes), 0, bytes);
  }
  Zeros(const Zeros&) = delete;
  ~Zeros() { std::free(data); }
};

// Each thread's share of a sum, which it adds to `total` when it leaves.
struct Share : Zeros<float> {
  float* total;
  int count;
  Share(float* total, int count) : Zeros(count), total(total), count(count) {}
  ~Share() {
#pragma omp critical
    for (int i = 0; i < count; i += 16) add(total + i, load(data + i));
  }
};

// One image with a margin of zeros.
template <int Side, int Channels>
struct Padded : Zeros<Half> {
  static constexpr int kPitch = (Side + 2) * Channels;
  Padded() : Zeros((Side + 2) * kPitch) {}
  Half* at(int row, int column) const { return data + row * kPitch + column * Channels; }
  void copy(const Half* image) {
    for (int r = 0; r < Side; r++)
      std::memcpy(at(r + 1, 1), image + r * Side * Channels, 2 * Side * Channels);
  }
  template <class Value>
  INLINE void fill(Value value) {  // From each place in an unpadded image, and its channel.
    for (int r = 0; r < Side; r++)
      for (int c = 0; c < Side; c++)
        UNROLLED for (int g = 0; g < Channels; g += 16)
          store(at(r + 1, c + 1) + g, value((r * Side + c) * Channels + g, g));
  }
};

// Two padded images, each channel paired with the other image's.
template <int Side, int Channels>
struct Twins {
  static constexpr int kPitch = (Side + 2) * Channels, kSize = (Side + 2) * kPitch;
  Padded<Side, Channels> one[2];
  Zeros<Pair> both{kSize};
  void interleave() {
    for (int i = 0; i < kSize; i += 16)
      _mm512_store_si512(both.data + i,
                         widened(one[0].data + i) | _mm512_slli_epi32(widened(one[1].data + i), 16));
  }
};

constexpr int vectors_for(int channels) { return channels > 16 ? 2 : 1; }

// A kernel as [tap][group of outputs][pair of inputs][output].
template <int In, int Out>
struct Packed : Zeros<Pair> {
  static constexpr int kGroup = 16 * vectors_for(Out);
  Packed(const float* kernel, int taps, bool transposed) : Zeros(taps * In * Out / 2) {
    Half* to = (Half*)data;
    for (int t = 0; t < taps; t++)
      for (int g = 0; g < Out; g += kGroup)
        for (int i = 0; i < In; i += 2)
          for (int o = g; o < g + kGroup; o += 8, to += 16) {
            float values[16];
            for (int k = 0; k < 16; k++) {
              const int input = i + k % 2, output = o + k / 2;
              values[k] = kernel[t * In * Out + (transposed ? output * In + input : input * Out + output)];
            }
            store(to, load(values));
          }
  }
  const Pair* tap(int t) const { return data + t * In * Out / 2; }
};

struct Tap {
  const Half* x;
  const Pair* weights;
};

// Sums the taps over a square of `Side` outputs, and hands each vector to `take`.
// `Rows` says that each three taps are neighbours, which then share their loads.
template <int In, int Out, int Side, int Stride, bool Rows = false, class Take>
INLINE void convolve(const Tap* taps, int count, Take take) {
  constexpr int V = vectors_for(Out), P = 16 / V, pairs = In / 2;
  constexpr int step = Stride * pairs, pitch = (Side * Stride + 2) * step;
  for (int g = 0; g < Out; g += 16 * V)
    for (int r = 0; r < Side; r++)
      for (int c = 0; c < Side; c += P) {
        Lanes sums[P][V] = {};
        // Products with the margin are left out: at 8 px they are a sixth of all.
        for (int t = Rows && r == 0 ? 3 : 0; t < (Rows && r == Side - 1 ? 6 : count); t += Rows ? 3 : 1) {
          const Pair* x = (const Pair*)taps[t].x + r * pitch + c * step;
          const float* w = (const float*)taps[t].weights + g * pairs;
          constexpr int K = Rows ? 3 : 1;
          const long apart = Rows ? taps[1].weights - taps[0].weights : 0;
          for (int i = 0; i < pairs; i++) {
            Lanes many[K][V];
            UNROLLED for (int k = 0; k < K; k++)
              UNROLLED for (int v = 0; v < V; v++) many[k][v] = load(w + k * apart + (i * V + v) * 16);
            // Every third pixel in turn, so that neighbouring products do not wait for each other.
            UNROLLED for (int first = 0; first < K; first++)
              UNROLLED for (int p = first; p < P + K - 1; p += K) {
                if (Rows && Side == P && (p == 0 || p == P + 1)) continue;
                const Lanes one = spread(x + p * step + i);
                UNROLLED for (int k = 0; k < K; k++)
                  UNROLLED for (int v = 0; v < V; v++)
                    if (p - k >= 0 && p - k < P) dot(sums[p - k][v], many[k][v], one);
              }
          }
        }
        UNROLLED for (int p = 0; p < P; p++)
          UNROLLED for (int v = 0; v < V; v++) take(r, c + p, g + 16 * v, sums[p][v]);
      }
}

// Adds two images' share of a kernel's gradient.
template <int Size, int Stride, int InSide, int In, int Side, int Out>
void correlate(const Twins<InSide, In>& x, const Twins<Side, Out>& y, float* gradient) {
  constexpr int V = vectors_for(Out), run = Size * In, T = 16 / V, band = 8;
  if constexpr (Size == 3 && Stride == 1) {  // An input serves three taps, with three slopes.
    constexpr int I = In < 8 ? In : 8;
    for (int top = 0; top < Side; top += band)
      for (int g = 0; g < Out; g += 16)
        for (int row = 0; row < 3; row++)
          for (int i = 0; i < In; i += I) {
            Lanes sums[3][I] = {};
            for (int r = std::max(top, 1 - row); r < std::min(top + band, Side + 1 - row); r++) {
              const Pair* from = x.both.data + (r + row) * x.kPitch + In + i;
              const float* slopes = (const float*)y.both.data + (r + 1) * y.kPitch + 2 * Out + g;
              Lanes before{}, own = load(slopes - Out);
              const auto column = [&](bool first, bool last) __attribute__((always_inline)) {
                const Lanes next = load(slopes);
                UNROLLED for (int k = 0; k < I; k++) {
                  const Lanes one = spread(from + k);
                  if (!last) dot(sums[0][k], next, one);
                  dot(sums[1][k], own, one);
                  if (!first) dot(sums[2][k], before, one);
                }
                before = own, own = next, from += In, slopes += Out;
              };
              column(true, false);
              _Pragma("GCC unroll 2") for (int c = 2; c < Side; c++) column(false, false);
              column(false, true);
            }
            UNROLLED for (int t = 0; t < 3; t++)
              UNROLLED for (int k = 0; k < I; k++) add(gradient + ((3 * row + t) * In + i + k) * Out + g, sums[t][k]);
          }
    return;
  }
  for (int top = 0; top < Side; top += band)
    for (int g = 0; g < Out; g += 16 * V)
      for (int t = 0; t < Size * run; t += T) {
        Lanes sums[T][V] = {};
        const Pair* corner = x.both.data + (Size == 1) * (x.kPitch + In) + t / run * x.kPitch + t % run;
        for (int r = top; r < top + band; r++) {
          const Pair* from = corner + r * Stride * x.kPitch;
          const float* slopes = (const float*)y.both.data + (r + 1) * y.kPitch + Out + g;
          for (int c = 0; c < Side; c++, from += Stride * In, slopes += Out)
            UNROLLED for (int k = 0; k < T; k++)
              UNROLLED for (int v = 0; v < V; v++) dot(sums[k][v], load(slopes + 16 * v), spread(from + k));
        }
        UNROLLED for (int k = 0; k < T; k++)
          UNROLLED for (int v = 0; v < V; v++) add(gradient + (t + k) * Out + g + 16 * v, sums[k][v]);
      }
}

// Batch norm. Its `rows` are the scale, the bias, the mean and the variance.
template <int C>
struct Norm {
  alignas(64) float gain[C], shift[C], of_y[C], constant[C];
  float* rows;
  explicit Norm(float* rows) : rows(rows) { settle(); }
  float precision(int c) const { return 1 / std::sqrt(rows[3 * C + c] + 1e-5f); }
  void settle() {
    for (int c = 0; c < C; c++)
      gain[c] = rows[c] * precision(c), shift[c] = rows[C + c] - rows[2 * C + c] * gain[c];
  }
  void measure(const float* sums, float count) {
    for (int c = 0; c < C; c++) {
      const float mean = rows[2 * C + c] = sums[c] / count;
      rows[3 * C + c] = std::max(0.f, sums[C + c] / count - mean * mean);
    }
    settle();
  }
  // From the sums of a slope and of its product with y. `count` is 0 in inference mode.
  void differentiate(const float* sums, float count, float* gradient) {
    std::fill_n(gradient, 4 * C, 0);
    for (int c = 0; c < C; c++) {
      const float mean = rows[2 * C + c];
      gradient[c] = (sums[C + c] - mean * sums[c]) * precision(c), gradient[C + c] = sums[c];
      of_y[c] = count ? -gain[c] * precision(c) * gradient[c] / count : 0;
      constant[c] = count ? -gain[c] * sums[c] / count - of_y[c] * mean : 0;
    }
  }
  INLINE Lanes forward(const Half* y, int g) const { return load(y) * load(gain + g) + load(shift + g); }
  INLINE Lanes backward(Lanes slope, const Half* y, int g) const {
    return slope * load(gain + g) + load(y) * load(of_y + g) + load(constant + g);
  }
};

// Sums of `a` and of `a * b` over one image, which keeps the rounding error small.
template <int C>
struct Moments {
  Lanes plain[C / 16] = {}, products[C / 16] = {};
  INLINE void note(int g, Lanes a, Lanes b) { plain[g / 16] += a, products[g / 16] += a * b; }
  INLINE void add_to(float* sums) {
    for (int v = 0; v < C / 16; v++) add(sums + 16 * v, plain[v]), add(sums + C + 16 * v, products[v]);
  }
};

template <int Size, int Stride, int Side, int InSide, int In, int Out>
void measured_convolution(const Padded<InSide, In>& x, const Packed<In, Out>& kernel, Half* y, float* sums, const Half* next) {
  Tap taps[9];
  for (int t = 0; t < Size * Size; t++)
    taps[t] = {Size == 1 ? x.at(1, 1) : x.at(t / 3, t % 3), kernel.tap(t)};
  Moments<Out> moments;
  convolve<In, Out, Side, Stride, Size == 3 && Stride == 1>(taps, Size * Size, [&](int r, int c, int g, Lanes v) {
    const int at = (r * Side + c) * Out + g;
    store(y + at, v), moments.note(g, v, v), fetch(at, next, y + Side * Side * Out);
  });
  moments.add_to(sums);
}

template <int Side, int In, int Out, class Take>
INLINE void to_inputs(const Padded<Side, In>& slopes, const Packed<In, Out>& kernel, Take take) {
  Tap taps[9];
  for (int t = 0; t < 9; t++) taps[t] = {slopes.at(t / 3, t % 3), kernel.tap(8 - t)};
  convolve<In, Out, Side, 1, true>(taps, 9, [&](int r, int c, int g, Lanes v) { take((r * Side + c) * Out + g, g, v); });
}

struct Buffers {
  std::vector<void*> inputs, outputs;
  int images;
  bool train;
  template <class T> T* in(int i) const { return (T*)inputs[i]; }
  template <class T> T* out(int i) const { return (T*)outputs[i]; }
};

// In: x, rows of the norms, kernels. Out: the result, rows as measured, each convolution's output.
// `In` of 4 is the stem, which has one layer.
template <int In, int C, int Side>
void forward(const Buffers& b) {
  constexpr bool stem = In == 4, strides = !stem && In != C;
  constexpr int S = 1 + strides, size = Side * Side * C, in_size = Side * Side * S * S * In;
  constexpr int layers = stem ? 1 : 2 + strides;
  const Half* x = b.in<Half>(0);
  Half *result = b.out<Half>(0), *y[3];
  float *rows = b.out<float>(1), sums[3][2 * C] = {}, count = b.images * Side * Side;
  std::copy_n(b.in<float>(1), layers * 4 * C, rows);
  for (int i = 0; i < 3; i++) y[i] = b.out<Half>(2 + i % layers);
  Norm<C> first(rows), second(rows + 1 % layers * 4 * C), shortcut(rows + 2 % layers * 4 * C);
  const Packed<In, C> k1(b.in<float>(2), 9, false), ks(b.in<float>(2 + 2 % layers), strides, false);
#pragma omp parallel
  {
    Padded<Side * S, In> padded;
    Share own(sums[0], 2 * C), own_shortcut(sums[2], 2 * C);
#pragma omp for schedule(guided) nowait
    for (long n = 0; n < b.images; n++) {
      padded.copy(x + n * in_size);
      measured_convolution<3, S, Side>(padded, k1, y[0] + n * size, own.data, x + (n + 1) * in_size);
      if constexpr (strides) measured_convolution<1, S, Side>(padded, ks, y[2] + n * size, own_shortcut.data, x + (n + 1) * in_size + size);
    }
  }
  if (b.train) first.measure(sums[0], count);
  if (b.train && strides) shortcut.measure(sums[2], count);
  if constexpr (!stem) {
    const Packed<C, C> k2(b.in<float>(3), 9, false);
#pragma omp parallel
    {
      Padded<Side, C> padded;
      Share own(sums[1], 2 * C);
#pragma omp for schedule(guided) nowait
      for (long n = 0; n < b.images; n++) {
        const Half* from = y[0] + n * size;
        padded.fill([&](int at, int g) { return relu(first.forward(from + at, g)); });
        measured_convolution<3, 1, Side>(padded, k2, y[1] + n * size, own.data, from + size);
      }
    }
    if (b.train) second.measure(sums[1], count);
  }
#pragma omp parallel for schedule(guided)
  for (long n = 0; n < b.images; n++)
    for (long pixel = n * size; pixel < (n + 1) * size; pixel += C)
      UNROLLED for (int g = 0; g < C; g += 16) {
        const long at = pixel + g;
        store(result + at, relu(stem ? first.forward(y[0] + at, g)
                                     : second.forward(y[1] + at, g) +
                                           (strides ? shortcut.forward(y[2] + at, g) : load(x + at))));
      }
}

// In: the slope, the result, x, rows as measured, kernels, each convolution's output.
// Out: the gradients of x, of the rows and of the kernels, then room for the hidden layer's slope.
template <int In, int C, int Side>
void backward(const Buffers& b) {
  constexpr bool stem = In == 4, strides = !stem && In != C;
  constexpr int S = 1 + strides, size = Side * Side * C, in_size = Side * Side * S * S * In;
  constexpr int layers = stem ? 1 : 2 + strides;
  const Half *slope = b.in<Half>(0), *result = b.in<Half>(1), *x = b.in<Half>(2), *y[3];
  float *rows = b.in<float>(3), *to_rows = b.out<float>(1), *kernel[3], *to_kernel[3];
  Half *to_x = b.out<Half>(0), *hidden = b.out<Half>(2 + layers);
  for (int i = 0; i < 3; i++)
    kernel[i] = b.in<float>(4 + i % layers), y[i] = b.in<Half>(4 + layers + i % layers),
    to_kernel[i] = b.out<float>(2 + i % layers);
  const int counts[] = {9 * In * C, 9 * C * C, strides * In * C};
  for (int i = 0; i < layers; i++) std::fill_n(to_kernel[i], counts[i], 0);
  float sums[3][2 * C] = {}, count = b.train * b.images * Side * Side;
  Norm<C> first(rows), second(rows + 1 % layers * 4 * C), shortcut(rows + 2 % layers * 4 * C);
  const auto passed = [=](long at) { return where_positive(load(result + at), load(slope + at)); };
#pragma omp parallel
  {
    Share own(sums[!stem], 2 * C), own_shortcut(sums[2], 2 * C);
#pragma omp for schedule(guided) nowait
    for (long n = 0; n < b.images; n++) {
      Moments<C> main, other;
      for (long pixel = n * size; pixel < (n + 1) * size; pixel += C)
        UNROLLED for (int g = 0; g < C; g += 16) {
          const Lanes v = passed(pixel + g);
          main.note(g, v, load(y[1] + pixel + g));
          if (strides) other.note(g, v, load(y[2] + pixel + g));
        }
      main.add_to(own.data), other.add_to(own_shortcut.data);
    }
  }
  if constexpr (!stem) {
    second.differentiate(sums[1], count, to_rows + 4 * C);
    if (strides) shortcut.differentiate(sums[2], count, to_rows + 8 * C);
    const Packed<C, C> k2(kernel[1], 9, true);
#pragma omp parallel
    {
      Twins<Side, C> inputs, slopes;
      Share own(sums[0], 2 * C), gradient(to_kernel[1], counts[1]);
#pragma omp for schedule(guided) nowait
      for (long n = 0; n < b.images; n += 2) {
        for (int i = 0; i < 2; i++) {
          const long image = (n + i) * size;
          const Half* before = y[0] + image;
          inputs.one[i].fill([&](int at, int g) { return relu(first.forward(before + at, g)); });
          slopes.one[i].fill([&](int at, int g) { return second.backward(passed(image + at), y[1] + image + at, g); });
          Moments<C> moments;
          to_inputs(slopes.one[i], k2, [&](int at, int g, Lanes v) {
            fetch(image + size + at, y[0], y[1], result, slope, hidden);
            v = where_positive(first.forward(before + at, g), v);
            store(hidden + image + at, v), moments.note(g, v, load(before + at));
          });
          moments.add_to(own.data);
        }
        inputs.interleave(), slopes.interleave();
        correlate<3, 1>(inputs, slopes, gradient.data);
      }
    }
  }
  first.differentiate(sums[0], count, to_rows);
  constexpr int Wide = stem ? 16 : In;  // The stem's input needs no gradient.
  const Packed<C, Wide> k1(kernel[0], stem ? 0 : 9, true), ks(kernel[2], strides, true);
#pragma omp parallel
  {
    Twins<Side * S, In> inputs;
    Twins<Side, C> slopes, others;
    Share gradient(to_kernel[0], counts[0]), of_shortcut(to_kernel[2], counts[2]);
#pragma omp for schedule(guided) nowait
    for (long n = 0; n < b.images; n += 2) {
      for (int i = 0; i < 2; i++) {
        const long image = (n + i) * size;
        Half* to = to_x + (n + i) * in_size;
        inputs.one[i].copy(x + (n + i) * in_size);
        slopes.one[i].fill([&](int at, int g) {
          return first.backward(stem ? passed(image + at) : load(hidden + image + at), y[0] + image + at, g);
        });
        if constexpr (strides) {
          others.one[i].fill([&](int at, int g) { return shortcut.backward(passed(image + at), y[2] + image + at, g); });
          for (int parity = 0; parity < 4; parity++) {
            const int down = parity / 2, across = parity % 2;
            Tap taps[5];
            int used = 0;
            for (int t = 0; t < 9; t++)
              if (t / 3 % 2 != down && t % 3 % 2 != across)
                taps[used++] = {slopes.one[i].at(1 + (t / 3 == 0), 1 + (t % 3 == 0)), k1.tap(t)};
            if (!parity) taps[used++] = {others.one[i].at(1, 1), ks.tap(0)};
            convolve<C, In, Side, 1>(taps, used, [&](int r, int c, int g, Lanes v) {
              store(to + ((2 * r + down) * 2 * Side + 2 * c + across) * In + g, v);
            });
          }
        } else if constexpr (!stem) {
          to_inputs(slopes.one[i], k1, [&](int at, int, Lanes v) {
            fetch(image + size + at, y[0], x, result, slope, hidden, to_x);
            store(to + at, v + passed(image + at));
          });
        }
      }
      inputs.interleave(), slopes.interleave();
      correlate<3, S>(inputs, slopes, gradient.data);
      if constexpr (strides) others.interleave(), correlate<1, S>(inputs, others, of_shortcut.data);
    }
  }
}

ffi::Error either(ffi::RemainingArgs inputs, ffi::RemainingRets outputs, int64_t width, bool train, bool back) {
  Buffers b;
  for (size_t i = 0; i < inputs.size(); i++) b.inputs.push_back(inputs.get<ffi::AnyBuffer>(i)->untyped_data());
  for (size_t i = 0; i < outputs.size(); i++) b.outputs.push_back((*outputs.get<ffi::AnyBuffer>(i))->untyped_data());
  const auto shape = inputs.get<ffi::AnyBuffer>(back ? 2 : 0)->dimensions();
  b.images = shape[0], b.train = train;
#define CASE(In, C, Side, InSide)                                                        \
  if (shape[3] == In && width == C && shape[1] == InSide && shape[2] == InSide && b.images % 2 == 0) \
    return (back ? backward<In, C, Side> : forward<In, C, Side>)(b), ffi::Error::Success();
  CASE(4, 16, 32, 32) CASE(16, 16, 32, 32) CASE(16, 32, 16, 32)
  CASE(32, 32, 16, 16) CASE(32, 64, 8, 16) CASE(64, 64, 8, 8)
  return ffi::Error::InvalidArgument("This is not a layer of ResNet-20 on an even batch at 32 px.");
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(fscil_fused, either,
                              ffi::Ffi::Bind().RemainingArgs().RemainingRets()
                                  .Attr<int64_t>("width").Attr<bool>("train").Attr<bool>("back"));
