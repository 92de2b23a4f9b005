// A depthwise convolution or its filters' gradient, in one channel or a vector of them. Both take a *strip* of windows
// that lie side by side, and a *run* of neighbouring taps, so that the windows share the pixels that they load:
//
//     pixels     0 1 2 3 4 5
//     window 0   a b c           With a stride of 1, a strip of 4 and a run of 3,
//     window 1     a b c         6 pixels are loaded for 12 products.
//     window 2       a b c
//     window 3         a b c
//
// The convolution keeps a strip's sums in registers, and loops over the runs. The gradient keeps a run's, and loops
// over the strips in a band of rows.
#define UNROLL _Pragma("unroll")
#define LOAD_PIXELS                                                                                 \
    number pixels[PIXELS] = {0};                                                                    \
    const index_t y = v * y_stride + i * y_dilation - y_padding;                                    \
    UNROLL for (int at = 0; at < PIXELS; at++) {                                                    \
        const index_t x = (first + at / PITCH) * STRIDE + run * x_dilation + at % PITCH - x_padding; \
        if (y >= 0 && y < height && x >= 0 && x < width) pixels[at] = $pixel;                       \
    }
typedef $number number;
enum {
    $constants
    PITCH = STRIDE < RUN ? STRIDE : RUN,  // the stride, less any pixels that lie between two windows' runs
    PIXELS = (STRIP - 1) * PITCH + RUN,
};
$sizes
$sums
