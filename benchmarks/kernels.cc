// Direct float32 convolutions for narrow layers, in NHWC. kernels.py builds and calls them.
// The tiles are sized for AVX-512: each keeps up to 24 of its 32 registers as sums.

#include <algorithm>
#include <vector>

#include "xla/ffi/api/ffi.h"

#define UNROLLED _Pragma("GCC unroll 24")

namespace {

namespace ffi = xla::ffi;
using Input = ffi::Buffer<ffi::F32>;
using Output = ffi::ResultBuffer<ffi::F32>;

constexpr int kLanes = 16;
typedef float Lanes __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

Lanes& lanes(float* at, int vector) { return reinterpret_cast<Lanes*>(at)[vector]; }

// Zeros that begin on a cache line.
class Scratch {
  struct alignas(64) Line { float values[kLanes]; };
  std::vector<Line> lines_;

 public:
  explicit Scratch(int floats) : lines_(floats / kLanes + 1) {}
  float* data() { return lines_[0].values; }
  void clear() { std::fill(lines_.begin(), lines_.end(), Line{}); }
};

struct Maps {
  float* data;
  int images, height, width, channels;

  explicit Maps(const Input& buffer) : data(buffer.typed_data()) {
    auto shape = buffer.dimensions();
    images = shape[0], height = shape[1], width = shape[2], channels = shape[3];
  }
  int pitch() const { return width * channels; }
  float* row(long image, int index) const { return data + (image * height + index) * pitch(); }
  int vectors() const { return channels > kLanes ? 2 : 1; }  // Of channels, in one tile.
};

// Room for one of the images, with a margin of zeros.
struct Padded {
  Maps maps;
  int margin, pitch;
  Scratch pixels;

  Padded(Maps maps, int margin)
      : maps(maps), margin(margin), pitch((maps.width + 2 * margin) * maps.channels),
        pixels((maps.height + 2 * margin) * pitch) {}
  float* at(int row, int column) { return pixels.data() + row * pitch + column * maps.channels; }
  void read(int image) {
    for (int r = 0; r < maps.height; r++)
      std::copy_n(maps.row(image, r), maps.pitch(), at(r + margin, margin));
  }
  void write(int image) {
    for (int r = 0; r < maps.height; r++)
      std::copy_n(at(r + margin, margin), maps.pitch(), maps.row(image, r));
  }
};

// Windows side by side, each of `rows` runs of `run` floats, times one matrix of weights.
struct Product {
  float *x, *weights, *y;
  int rows, run, x_pitch, weights_pitch, y_step;
  bool adds_to_y;
};

// `Step` floats lie between windows. It is a constant so that one register addresses them all.
template <int Step, int Vectors, int Pixels>
int tile(Product& p) {
  Lanes sums[Pixels][Vectors];
  UNROLLED for (int i = 0; i < Pixels; i++)
    UNROLLED for (int v = 0; v < Vectors; v++)
      sums[i][v] = p.adds_to_y ? lanes(p.y + i * p.y_step, v) : Lanes{};
  float *x = p.x, *weights = p.weights;
  for (int r = 0; r < p.rows; r++, x += p.x_pitch)
    for (int c = 0; c < p.run; c++, weights += p.weights_pitch)
      UNROLLED for (int i = 0; i < Pixels; i++)
        UNROLLED for (int v = 0; v < Vectors; v++)
          sums[i][v] += x[i * Step + c] * lanes(weights, v);
  float* y = p.y;
  const int y_step = p.y_step;
  UNROLLED for (int i = 0; i < Pixels; i++)
    UNROLLED for (int v = 0; v < Vectors; v++) lanes(y + i * y_step, v) = sums[i][v];
  p.x += Pixels * Step, p.y += Pixels * y_step;
  return Pixels;
}

template <int Step, int Vectors>
void multiply(int pixels, Product p) {
  while (pixels)
    pixels -= pixels % 16 == 0  ? tile<Step, Vectors, 16 / Vectors>(p)
              : pixels % 9 == 0 ? tile<Step, Vectors, 9>(p)
              : pixels >= 8     ? tile<Step, Vectors, 8>(p)
              : pixels >= 4     ? tile<Step, Vectors, 4>(p)
                                : tile<Step, Vectors, 1>(p);
}

template <int Vectors>
auto multiplier(int step) {
  return step == 3    ? multiply<3, Vectors>
         : step == 16 ? multiply<16, Vectors>
         : step == 32 ? multiply<32, Vectors>
         : step == 64 ? multiply<64, Vectors>
                      : multiply<128, Vectors>;
}

auto multiplier(int step, int vectors) {
  return vectors == 1 ? multiplier<1>(step) : multiplier<2>(step);
}

ffi::Error convolve(Input inputs, Input kernel, Output outputs, int64_t stride) {
  const Maps x(inputs), y(*outputs);
  const int size = kernel.dimensions()[0], run = size * x.channels, taps = size * run;
  const int group = kLanes * y.vectors();
  Scratch weights(taps * y.channels);  // Packed by groups of outputs, to stay in the cache.
  for (int g = 0; g < y.channels; g += group)
    for (int t = 0; t < taps; t++)
      std::copy_n(kernel.typed_data() + t * y.channels + g, group,
                  weights.data() + g * taps + t * group);
  Padded padded(x, size / 2);
  const auto along_row = multiplier(stride * x.channels, y.vectors());
  for (int image = 0; image < x.images; image++) {
    padded.read(image);
    for (int g = 0; g < y.channels; g += group)
      for (int r = 0; r < y.height; r++)
        along_row(y.width,
                  {padded.at(r * stride, 0), weights.data() + g * taps, y.row(image, r) + g, size,
                   run, padded.pitch, group, y.channels, false});
  }
  return ffi::Error::Success();
}

// The kernel's last two axes come exchanged. Each of its taps adds to every stride-th pixel.
ffi::Error to_inputs(Input cotangent, Input kernel, Output gradient, int64_t stride) {
  const Maps y(cotangent), x(*gradient);
  const int size = kernel.dimensions()[0], step = stride * x.channels;
  Padded padded(x, size / 2);
  const auto along_row = multiplier(y.channels, x.vectors());
  for (int image = 0; image < x.images; image++) {
    padded.pixels.clear();
    for (int t = 0; t < size * size; t++)
      for (int g = 0; g < x.channels; g += kLanes * x.vectors())
        for (int r = 0; r < y.height; r++)
          along_row(y.width,
                    {y.row(image, r), kernel.typed_data() + t * y.channels * x.channels + g,
                     padded.at(r * stride + t / size, t % size) + g, 1, y.channels, 0, x.channels,
                     step, true});
    padded.write(image);
  }
  return ffi::Error::Success();
}

// Adds the outer products of `Taps` floats of each window with its cotangent, over a band of rows.
template <int Taps, int Vectors>
void correlate(float* x, int x_pitch, int x_step, Maps band, float* gradient) {
  Lanes sums[Taps][Vectors] = {};
  for (int r = 0; r < band.height; r++, x += x_pitch)
    for (int c = 0; c < band.width; c++, band.data += band.channels)
      UNROLLED for (int t = 0; t < Taps; t++)
        UNROLLED for (int v = 0; v < Vectors; v++)
          sums[t][v] += x[c * x_step + t] * lanes(band.data, v);
  UNROLLED for (int t = 0; t < Taps; t++)
    UNROLLED for (int v = 0; v < Vectors; v++) lanes(gradient + t * band.channels, v) += sums[t][v];
}

template <int Vectors>
auto correlator(int taps) {
  return taps == 8   ? correlate<8, Vectors>
         : taps == 9 ? correlate<9, Vectors>
                     : correlate<24 / Vectors, Vectors>;
}

ffi::Error to_kernel(Input inputs, Input cotangent, Output gradient, int64_t stride) {
  const Maps x(inputs), y(cotangent);
  const int size = gradient->dimensions()[0], run = size * x.channels;
  const int taps = run == 9 ? 9 : size == 1 ? 8 : 24 / y.vectors();
  const int rows_in_cache = std::max(1, 4096 / y.pitch());
  const auto over_band = y.vectors() == 1 ? correlator<1>(taps) : correlator<2>(taps);
  std::fill_n(gradient->typed_data(), gradient->element_count(), 0);
  Padded padded(x, size / 2);
  for (int image = 0; image < x.images; image++) {
    padded.read(image);
    for (int top = 0; top < y.height; top += rows_in_cache)
      for (int t = 0; t < size * run; t += taps)
        for (int g = 0; g < y.channels; g += kLanes * y.vectors()) {
          Maps band = y;
          band.data = y.row(image, top) + g, band.height = std::min(rows_in_cache, y.height - top);
          over_band(padded.at(top * stride + t / run, 0) + t % run, stride * padded.pitch,
                    stride * x.channels, band, gradient->typed_data() + t * y.channels + g);
        }
  }
  return ffi::Error::Success();
}

// For batch norm: each channel's sum of `a`, and then of `a * b`.
ffi::Error sums(Input first, Input second, Output output, int64_t) {
  const Maps a(first), b(second);
  const int vectors = a.channels / kLanes, floats = a.height * a.pitch();
  float* totals = output->typed_data();
  std::fill_n(totals, 2 * a.channels, 0);
  for (int image = 0; image < a.images; image++)
    for (int v = 0; v < vectors; v++) {
      Lanes plain{}, products{};  // One image at a time, which keeps the rounding error small.
      float *x = a.row(image, 0), *y = b.row(image, 0);
      for (int i = 0; i < floats; i += a.channels)
        plain += lanes(x + i, v), products += lanes(x + i, v) * lanes(y + i, v);
      lanes(totals, v) += plain, lanes(totals, vectors + v) += products;
    }
  return ffi::Error::Success();
}

}  // namespace

#define EXPORT(name)             \
  XLA_FFI_DEFINE_HANDLER_SYMBOL( \
      narrow_##name, name,       \
      ffi::Ffi::Bind().Arg<Input>().Arg<Input>().Ret<Input>().Attr<int64_t>("stride"))

EXPORT(convolve);
EXPORT(to_inputs);
EXPORT(to_kernel);
EXPORT(sums);
