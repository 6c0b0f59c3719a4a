// Puts weights in panels. It is a library of its own, which is soon built,
// so that weights can load while the kernels compile.
#include <vector>

#include "quantiser.h"

extern "C" int specjax_panel() { return kPanel; }

// Turns [outputs, lanes] 32-bit words into panels, a cache line of each output at a time.
extern "C" void specjax_arrange(const char* matrix, int64_t outputs, int64_t lanes, uint32_t* panels) {
  for (int64_t first = 0; first < outputs; first += kPanel, panels += lanes * kPanel)
    for (int64_t line = 0; line < lanes; line += 16)
      for (int c = 0; c < kPanel; c++)
        for (int64_t lane = line; lane < std::min(line + 16, lanes); lane++)
          std::memcpy(panels + lane * kPanel + c, matrix + ((first + c) * lanes + lane) * 4, 4);
}

// The results' rows are as long as if `padded` were the width.
extern "C" void specjax_quantise(const char* matrix, int is_bf16, int64_t outputs, int64_t width, int64_t padded, int bits,
                                 uint32_t* codes, uint8_t* scales, uint8_t* zeros, float* gains) {
  std::vector<uint32_t> row(padded);
  for (int64_t o = 0, groups = padded / (8 * bits); o < outputs; o++) {
    if (is_bf16) for (int64_t i = 0; i < width; i++) row[i] = uint32_t(reinterpret_cast<const Bf16*>(matrix)[o * width + i]) << 16;
    else std::memcpy(row.data(), matrix + 4 * o * width, 4 * width);
    gains[o] = (bits == 8 ? quantise<8> : quantise<4>)(row.data(), padded, codes + o * padded * bits / 32, scales + o * groups,
                                                       zeros ? zeros + o * groups : nullptr);
  }
}
