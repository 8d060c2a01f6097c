// Direct convolutions in NHWC. kernels.py builds and calls them.
// A tile keeps up to three quarters of the vector registers as sums: AVX-512 has 32, and AVX2 16.
// Sums and results are float32. Where the operands are bfloat16, each `float` holds a pair of them
// that are neighbours along the summed axis, so the same loops do half as many steps.

#ifndef LANES  // Floats in a vector. Either number is right on any processor, but one is faster.
#ifdef __AVX512F__
#define LANES 16
#else
#define LANES 8
#endif
#endif

#ifdef __AVX512BF16__
#include <immintrin.h>
#endif

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

#include "xla/ffi/api/ffi.h"

#define UNROLLED _Pragma("GCC unroll 24")

namespace {

namespace ffi = xla::ffi;
using Input = ffi::AnyBuffer;
using Output = ffi::Result<Input>;

constexpr int kLanes = LANES, kSums = kLanes == 16 ? 24 : 12;
typedef float Lanes __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));

Lanes& lanes(float* at, int vector) { return reinterpret_cast<Lanes*>(at)[vector]; }

float* floats(const Input& buffer) { return static_cast<float*>(buffer.untyped_data()); }

template <bool Paired>
Lanes multiply_add(Lanes sums, const float& one, Lanes many) {
  if constexpr (!Paired) return sums + one * many;
#if defined(__AVX512BF16__) && LANES == 16
  return _mm512_dpbf16_ps(sums, (__m512bh)many, (__m512bh)_mm512_set1_ps(one));
#else
  uint32_t pair;
  std::memcpy(&pair, &one, 4);
  const Bits a = Bits{} + pair, b = (Bits)many;
  return sums + Lanes(a << 16) * Lanes(b << 16) + Lanes(a & 0xffff0000) * Lanes(b & 0xffff0000);
#endif
}

// Zeros that begin on a cache line.
class Scratch {
  struct alignas(64) Line { float values[16]; };
  std::vector<Line> lines_;

 public:
  explicit Scratch(int floats) : lines_(floats / 16 + 1) {}
  float* data() { return lines_[0].values; }
  void clear() { std::fill(lines_.begin(), lines_.end(), Line{}); }
};

struct Maps {
  float* data;
  bool paired;
  int images, height, width, channels;  // A pair counts as one channel.

  explicit Maps(const Input& buffer)
      : data(floats(buffer)), paired(buffer.element_type() == ffi::BF16) {
    auto shape = buffer.dimensions();
    images = shape[0], height = shape[1], width = shape[2], channels = shape[3] >> paired;
  }
  int pitch() const { return width * channels; }
  float* row(long image, int index) const { return data + (image * height + index) * pitch(); }
  int vectors() const { return channels > kLanes ? 2 : 1; }  // Of channels, in one tile.
};

// Room for one of the images, with a margin of zeros.
// With `two_images`, each channel of bfloat16 is paired with the same channel of the next image.
struct Padded {
  Maps maps;
  bool two_images;
  int margin, channels, pitch;
  Scratch pixels;

  Padded(Maps maps, int margin, bool two_images = false)
      : maps(maps), two_images(two_images), margin(margin), channels(maps.channels << two_images),
        pitch((maps.width + 2 * margin) * channels), pixels((maps.height + 2 * margin) * pitch) {}
  float* at(int row, int column) { return pixels.data() + row * pitch + column * channels; }
  void read(int image) {
    const bool last = image + 1 == maps.images;
    for (int r = 0; r < maps.height; r++)
      if (two_images)
        interleave(maps.row(image, r), maps.row(image + !last, r), last, at(r + margin, margin));
      else
        std::copy_n(maps.row(image, r), maps.pitch(), at(r + margin, margin));
  }
  void write(int image) {
    for (int r = 0; r < maps.height; r++)
      std::copy_n(at(r + margin, margin), maps.pitch(), maps.row(image, r));
  }
  void interleave(float* first, float* second, bool first_alone, float* pairs) {
    typedef uint16_t Halves __attribute__((vector_size(2 * kLanes), aligned(2), may_alias));
    const uint32_t upper = first_alone ? 0 : 0xffff0000;
    for (int v = 0, vectors = maps.width * channels / kLanes; v < vectors; v++) {
      const Bits low = __builtin_convertvector(reinterpret_cast<Halves*>(first)[v], Bits);
      const Bits high = __builtin_convertvector(reinterpret_cast<Halves*>(second)[v], Bits);
      lanes(pairs, v) = Lanes(low | (high << 16 & upper));
    }
  }
};

// Windows side by side, each of `rows` runs of `run` floats, times one matrix of weights.
struct Product {
  float *x, *weights, *y;
  int rows, run, x_step, x_pitch, weights_pitch, y_step;
  bool adds_to_y;
};

// `Step` is `x_step` as a constant, so that one register addresses all windows, or else 0.
template <bool Paired, int Step, int Vectors, int Pixels>
int tile(Product& p) {
  const long step = Step ? Step : p.x_step;
  Lanes sums[Pixels][Vectors];
  UNROLLED for (int i = 0; i < Pixels; i++)
    UNROLLED for (int v = 0; v < Vectors; v++)
      sums[i][v] = p.adds_to_y ? lanes(p.y + i * p.y_step, v) : Lanes{};
  float *x = p.x, *weights = p.weights;
  for (int r = 0; r < p.rows; r++, x += p.x_pitch)
    for (int c = 0; c < p.run; c++, weights += p.weights_pitch)
      UNROLLED for (int i = 0; i < Pixels; i++)
        UNROLLED for (int v = 0; v < Vectors; v++)
          sums[i][v] = multiply_add<Paired>(sums[i][v], x[i * step + c], lanes(weights, v));
  float* y = p.y;
  const int y_step = p.y_step;
  UNROLLED for (int i = 0; i < Pixels; i++)
    UNROLLED for (int v = 0; v < Vectors; v++) lanes(y + i * y_step, v) = sums[i][v];
  p.x += Pixels * step, p.y += Pixels * y_step;
  return Pixels;
}

template <bool Paired, int Step, int Vectors>
void multiply(int pixels, Product p) {
  while (pixels)
    if constexpr (kSums == 12)
      pixels -= pixels == 6 || pixels > 8 ? tile<Paired, Step, Vectors, 6>(p)
                : pixels >= 4             ? tile<Paired, Step, Vectors, 4>(p)
                                          : tile<Paired, Step, Vectors, 1>(p);
    else
      pixels -= pixels % 16 == 0  ? tile<Paired, Step, Vectors, 16 / Vectors>(p)
                : pixels % 9 == 0 ? tile<Paired, Step, Vectors, 9>(p)
                : pixels % 7 == 0 ? tile<Paired, Step, Vectors, 7>(p)
                : pixels >= 8     ? tile<Paired, Step, Vectors, 8>(p)
                : pixels >= 4     ? tile<Paired, Step, Vectors, 4>(p)
                                  : tile<Paired, Step, Vectors, 1>(p);
}

template <bool Paired, int Vectors>
auto multiplier(int step) {
  constexpr int narrowest = Paired ? 8 : 3;
  return step == narrowest ? multiply<Paired, narrowest, Vectors>
         : step == 16      ? multiply<Paired, 16, Vectors>
         : step == 32      ? multiply<Paired, 32, Vectors>
         : step == 64      ? multiply<Paired, 64, Vectors>
                           : multiply<Paired, 0, Vectors>;
}

auto multiplier(bool paired, int step, int vectors) {
  return vectors == 1 ? (paired ? multiplier<true, 1> : multiplier<false, 1>)(step)
                      : (paired ? multiplier<true, 2> : multiplier<false, 2>)(step);
}

ffi::Error convolve(Input inputs, Input kernel, Output outputs, int64_t stride) {
  const Maps x(inputs), y(*outputs);
  const int size = kernel.dimensions()[0], run = size * x.channels, taps = size * run;
  const int group = kLanes * y.vectors(), step = stride * x.channels;
  Scratch weights(taps * y.channels);  // Packed by groups of outputs, to stay in the cache.
  for (int g = 0; g < y.channels; g += group)
    for (int t = 0; t < taps; t++)
      std::copy_n(floats(kernel) + t * y.channels + g, group,
                  weights.data() + g * taps + t * group);
  Padded padded(x, size / 2);
  const auto along_row = multiplier(x.paired, step, y.vectors());
  for (int image = 0; image < x.images; image++) {
    padded.read(image);
    for (int g = 0; g < y.channels; g += group)
      for (int r = 0; r < y.height; r++)
        along_row(y.width,
                  {padded.at(r * stride, 0), weights.data() + g * taps, y.row(image, r) + g, size,
                   run, step, padded.pitch, group, y.channels, false});
  }
  return ffi::Error::Success();
}

// The kernel's last two axes come exchanged. Each of its taps adds to every stride-th pixel.
ffi::Error to_inputs(Input cotangent, Input kernel, Output gradient, int64_t stride) {
  const Maps y(cotangent), x(*gradient);
  const int size = kernel.dimensions()[0], step = stride * x.channels;
  Padded padded(x, size / 2);
  const auto along_row = multiplier(y.paired, y.channels, x.vectors());
  for (int image = 0; image < x.images; image++) {
    padded.pixels.clear();
    for (int t = 0; t < size * size; t++)
      for (int g = 0; g < x.channels; g += kLanes * x.vectors())
        for (int r = 0; r < y.height; r++)
          along_row(y.width,
                    {y.row(image, r), floats(kernel) + t * y.channels * x.channels + g,
                     padded.at(r * stride + t / size, t % size) + g, 1, y.channels, y.channels, 0,
                     x.channels, step, true});
    padded.write(image);
  }
  return ffi::Error::Success();
}

// Rows of a cotangent, and the windows of the input that gave them.
struct Band {
  float *x, *y;
  int rows, width, x_pitch, x_step, channels;
};

// Adds the outer products of `Taps` floats of each window with its cotangent.
template <bool Paired, int Taps, int Vectors>
void correlate(Band b, float* gradient) {
  Lanes sums[Taps][Vectors] = {};
  for (int r = 0; r < b.rows; r++, b.x += b.x_pitch)
    for (int c = 0; c < b.width; c++, b.y += b.channels)
      UNROLLED for (int t = 0; t < Taps; t++)
        UNROLLED for (int v = 0; v < Vectors; v++)
          sums[t][v] = multiply_add<Paired>(sums[t][v], b.x[c * b.x_step + t], lanes(b.y, v));
  UNROLLED for (int t = 0; t < Taps; t++)
    UNROLLED for (int v = 0; v < Vectors; v++) lanes(gradient + t * b.channels, v) += sums[t][v];
}

constexpr int kColourTaps = kSums == 24 ? 9 : 3;  // A row of a window of three channels has 9.

template <bool Paired, int Vectors>
auto correlator(int taps) {
  return taps == kSums / 3     ? correlate<Paired, kSums / 3, Vectors>
         : taps == kColourTaps ? correlate<false, kColourTaps, Vectors>
                               : correlate<Paired, kSums / Vectors, Vectors>;
}

auto correlator(bool paired, int taps, int vectors) {
  return vectors == 1 ? (paired ? correlator<true, 1> : correlator<false, 1>)(taps)
                      : (paired ? correlator<true, 2> : correlator<false, 2>)(taps);
}

ffi::Error to_kernel(Input inputs, Input cotangent, Output gradient, int64_t stride) {
  const bool paired = Maps(inputs).paired;
  const int size = gradient->dimensions()[0], vectors = Maps(*gradient).vectors();
  Padded x(Maps(inputs), size / 2, paired), y(Maps(cotangent), 0, paired);
  const int run = size * x.channels;
  const int taps = run == 9 ? kColourTaps : size == 1 ? kSums / 3 : kSums / vectors;
  const int rows_in_cache = std::max(1, 4096 / (y.maps.width * std::min(y.channels, 64)));
  const int step = stride;
  const auto over_band = correlator(paired, taps, vectors);
  std::fill_n(floats(*gradient), gradient->element_count(), 0);
  for (int image = 0; image < x.maps.images; image += 1 + paired) {
    x.read(image), y.read(image);
    for (int top = 0; top < y.maps.height; top += rows_in_cache)
      for (int t = 0; t < size * run; t += taps)
        for (int g = 0; g < y.channels; g += kLanes * vectors)
          over_band({x.at(top * step + t / run, 0) + t % run, y.at(top, 0) + g,
                     std::min(rows_in_cache, y.maps.height - top), y.maps.width, step * x.pitch,
                     step * x.channels, y.channels},
                    floats(*gradient) + t * y.channels + g);
  }
  return ffi::Error::Success();
}

// For batch norm: each channel's sum of `a`, and then of `a * b`.
ffi::Error sums(Input first, Input second, Output output, int64_t) {
  const Maps a(first), b(second);
  const int vectors = a.channels / kLanes, length = a.height * a.pitch();
  float* totals = floats(*output);
  std::fill_n(totals, 2 * a.channels, 0);
  for (int image = 0; image < a.images; image++)
    for (int v = 0; v < vectors; v++) {
      Lanes plain{}, products{};  // One image at a time, which keeps the rounding error small.
      float *x = a.row(image, 0), *y = b.row(image, 0);
      for (int i = 0; i < length; i += a.channels)
        plain += lanes(x + i, v), products += lanes(x + i, v) * lanes(y + i, v);
      lanes(totals, v) += plain, lanes(totals, vectors + v) += products;
    }
  return ffi::Error::Success();
}

}  // namespace

#define EXPORT(name)             \
  XLA_FFI_DEFINE_HANDLER_SYMBOL( \
      fscil_##name, name,        \
      ffi::Ffi::Bind().Arg<Input>().Arg<Input>().Ret<Input>().Attr<int64_t>("stride"))

EXPORT(convolve);
EXPORT(to_inputs);
EXPORT(to_kernel);
EXPORT(sums);
