// Puts weights in the layouts of linear.h and quantised.h. It is a library of its own, which is soon built,
// so that weights can load while the kernels compile.
#include "quantised.h"

extern "C" int specjax_panel() { return kPanel; }

// Turns [outputs, lanes] 32-bit words into panels, a cache line of each output at a time.
extern "C" void specjax_arrange(const char* matrix, int64_t outputs, int64_t lanes, uint32_t* panels) {
  for (int64_t first = 0; first < outputs; first += kPanel, panels += lanes * kPanel)
    for (int64_t line = 0; line < lanes; line += 16)
      for (int c = 0; c < kPanel; c++)
        for (int64_t lane = line; lane < std::min(line + 16, lanes); lane++)
          std::memcpy(panels + lane * kPanel + c, matrix + ((first + c) * lanes + lane) * 4, 4);
}

extern "C" void specjax_quantise(const float* matrix, int64_t outputs, int64_t width, int bits, uint32_t* panels) {
  (bits == 8 ? quantise<Codes<8>> : quantise<Codes<4>>)(matrix, outputs, width, panels);
}
