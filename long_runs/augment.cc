// Pillow's operations of AutoAugment on a batch of 32 px RGB images, in place. augment.py calls it.

#include <algorithm>
#include <cstdint>
#include <cstring>

namespace {

constexpr int kSide = 32, kPixels = kSide * kSide, kRow = 3 * kSide, kValues = 3 * kPixels;
enum Kind { kNothing, kMove, kTable, kColour, kContrast, kSharpness, kAutocontrast, kEqualise };

int grey(const uint8_t* p) { return (p[0] * 19595 + p[1] * 38470 + p[2] * 7471 + 0x8000) >> 16; }

// Each pixel's source or each level's value is in `table`. A negative source is grey.
void change(uint8_t* __restrict x, int kind, float factor, const int32_t* table) {
  uint8_t other[kValues];
  if (kind == kMove) {
    std::memcpy(other, x, kValues);
    for (int p = 0; p < kPixels; p++)
      for (int c = 0; c < 3; c++) x[3 * p + c] = table[p] < 0 ? 128 : other[3 * table[p] + c];
  } else if (kind == kTable) {
    for (int i = 0; i < kValues; i++) x[i] = table[x[i]];
  } else if (kind >= kAutocontrast) {
    for (int c = 0; c < 3; c++) {
      int counts[256] = {}, levels[256], low = 0, high = 255;
      for (int i = c; i < kValues; i += 3) counts[x[i]]++;
      while (!counts[low]) low++;
      while (!counts[high]) high--;
      const int step = (kPixels - counts[high]) / 255;
      if (low == high || (kind == kEqualise && !step)) continue;
      const double scale = 255. / (high - low);
      for (int v = low, below = step / 2; v <= high; below += counts[v++])
        levels[v] = std::min(255, kind == kEqualise ? below / step : int(v * scale - low * scale));
      for (int i = c; i < kValues; i += 3) x[i] = levels[x[i]];
    }
  } else if (kind != kNothing) {
    if (kind == kSharpness) {
      std::memcpy(other, x, kValues);
      for (int r = 1; r < kSide - 1; r++)
        for (int i = r * kRow + 3; i < (r + 1) * kRow - 3; i++) {
          const auto three = [&](int at) { return x[at - 3] + x[at] + x[at + 3]; };
          other[i] = (three(i - kRow) + three(i) + three(i + kRow) + 4 * x[i] + 6) / 13;
        }
    } else {
      int sum = 0;
      for (int i = 0; i < kValues; i += 3) sum += other[i] = other[i + 1] = other[i + 2] = grey(x + i);
      if (kind == kContrast) std::memset(other, (sum + kPixels / 2) / kPixels, kValues);
    }
    for (int i = 0; i < kValues; i++) x[i] = std::clamp(int(other[i] + factor * (x[i] - other[i])), 0, 255);
  }
}

}  // namespace

// Each image takes two of the operations that the last three arrays describe, and then Cutout.
extern "C" void augment(uint8_t* x, long images, const int64_t* chosen, const int64_t* centres,
                        const int32_t* kinds, const float* factors, const int32_t* tables) {
  for (long n = 0; n < images; n++, x += kValues, chosen += 2, centres += 2) {
    for (int i = 0; i < 2; i++) change(x, kinds[chosen[i]], factors[chosen[i]], tables + chosen[i] * kPixels);
    const auto within = [](long at) { return std::clamp<long>(at, 0, kSide); };
    const long left = within(centres[0] - 8), right = within(centres[0] + 8);
    for (long r = within(centres[1] - 8); r < within(centres[1] + 8); r++)
      std::memset(x + r * kRow + 3 * left, 128, 3 * (right - left));
  }
}
