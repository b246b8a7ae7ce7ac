//! The cases: a list that reaches each family's paths and edges, and a seeded draw.

use fastrand::Rng;

pub const PASSES: &str = "forward|input_grad|weight_grad";

const CONVOLUTIONS: &[&str] = &[
    // Wide filters at stride 1, ragged in every dimension.
    "bf16|tf32 nchw|nhwc batch=3 in=40 out=72 size=13x11 filter=3 pad=1 bias relu",
    "f16 batch=2 in=64 out=136 size=8x16 filter=3 pad=1 weight=transposed varying",
    "bf16 batch=2 in=33 out=35 size=9x14 filter=5x2 pad=1x2 input=shifted output=shifted",
    "bf16 batch=2 in=24 out=40 size=27x29 filter=3 pad=6 dilation=6 multiprocessors=132",
    // TMA gathers the windows, even of a tensor that is smaller than one tile.
    "bf16|tf32 nhwc batch=1 in=136 out=72 size=2x3|7x7 filter=3 pad=1 bias multiprocessors=132",
    "bf16|tf32 nhwc batch=3 in=64 out=40 size=23x19 filter=3x2 stride=2x3 pad=1x2 dilation=1x2 bias",
    "bf16 nhwc batch=3 in=24 out=64 size=23x19 filter=3x2 pad=2x0 dilation=2x3",
    "f16 nhwc batch=2 in=64 out=24 size=7x9x10 filter=2x3x1 stride=2x2x1 pad=0x1x1",
    // The same with ragged channels, weights to copy, and phases that have one tap, several or none.
    "bf16|tf32 nhwc batch=5 in=72 out=136 size=21x20 filter=3 stride=2 pad=1 weight=first|last bias",
    "bf16|tf32 nhwc batch=9 in=40 out=72 size=20x31 filter=2x1 stride=3x2 pad=3x0 dilation=2x1",
    "f16 nhwc batch=3 in=48 out=104 size=9x11x12 filter=3x2x4 stride=2x1x2 pad=1x0x1 varying",
    // Copied for TMA: with channels to pad, planes that are read in place, and weights to reorder.
    "bf16|tf32 batch=3 in=60 out=72 size=23x19 filter=3x2 pad=1x2 dilation=2x1 weight=first|transposed",
    "f16|tf32 batch=3 in=64 out=40 size=20x18 filter=3 pad=1",
    "bf16|tf32 nchw|nhwc batch=3 in=38 out=67|72 size=8x20 stride=2x1",
    // Patches: each swizzle, filters of several tiles of rows, merged and whole groups, and volumes.
    "bf16 nhwc batch=2 in=16|72 out=24|56 size=19x21 filter=7x4 pad=4x0 dilation=1x2 input=last|padded",
    "f16 nhwc batch=2 groups=6 in=4|24 out=8 size=9x18 filter=3x5 pad=0x3 dilation=2x1 fixed|varying",
    "bf16 nhwc batch=2 in=32 out=32 size=5x6x9 filter=3x2x3 stride=2x1x1 pad=1 multiprocessors=132",
    // Strips, with and without a halo of their own, and rows that TMA loads.
    "bf16|tf32 nchw|nhwc batch=2 in=24 out=72 size=7x200 filter=3|4x1 pad=1x0 bias nan sm=90|80",
    "f16 nhwc batch=3 in=64 out=32|136 size=4x9x150 filter=3x2x3 pad=1x1x2 dilation=1x2x2",
    "bf16 nhwc batch=2 groups=2 in=32 out=64 size=22x190 filter=3 stride=2x1|2 pad=1",
    // Pointwise.
    "bf16|tf32 nhwc batch=3 in=72 out=67|80 size=9x7 input=last|shifted bias relu",
    "bf16 nchw|nhwc batch=3 in=72 out=80 size=12x12 bias gelu",
    "tf32 batch=5 in=36 out=70 size=7x7",
    // Planes that TMA reads and stores, with few filters or many, and weights to copy.
    "f16 batch=5 in=72|130 out=3|200 size=20x22 bias silu nan",
    // Planes that start inside a sector, in tiles that reach into several images or into none.
    "bf16|tf32 batch=3 in=16 out=72 size=33x35 filter=1|3 pad=0|1 bias relu output=first|shifted",
    "f16 batch=2 groups=2 in=16 out=70 size=3x21x17 filter=2x1x3 pad=1x0x0 nan",
    // Channels that move in pairs, or one by one.
    "bf16|tf32 nhwc batch=9 in=58 out=67 size=31x30 multiprocessors=16",
    // Strided, with pixels that no tap reaches.
    "bf16 nchw|nhwc batch=2 in=32 out=48 size=15x18 filter=3 stride=2 pad=1",
    "tf32 batch=2 in=24 out=40 size=11x13 stride=3",
    "bf16|tf32 nchw|nhwc batch=2 in=40 out=24 size=11x16 stride=2",
    "f16 batch=2 in=16 out=24 size=12x9 filter=2 stride=2 dilation=2 varying",
    // Few channels.
    "bf16|tf32 batch=2 in=3 out=40 size=30x28 filter=7 stride=2 pad=3 bias",
    "bf16 batch=2 in=3 out=48 size=32x48 filter=16 stride=16",
    "tf32 batch=5 in=1 out=6 size=32x32 filter=5 bias relu",
    "bf16 batch=5 in=6 out=16 size=14x14 filter=5 bias",
    // Groups and depthwise.
    "bf16 nchw|nhwc batch=2 groups=3 in=8 out=16 size=9x10 filter=3 pad=1 bias",
    "bf16 nchw|nhwc batch=3 groups=24 size=14x14 filter=7 pad=3 bias silu",
    "f32 nchw|nhwc batch=2 groups=12 size=21x24 filter=3 stride=2 pad=1 varying",
    "f16 batch=2 groups=5 out=2 size=300 filter=4 pad=3 input=shifted",
    "f16 nhwc batch=2 groups=44 size=4x5x6 filter=3 stride=2x1x1 pad=1x2x2 dilation=1x2x2 bias",
    "bf16 batch=40 groups=3 size=16x24 filter=3 pad=1 input=far output=far multiprocessors=1",
    // One and three dimensions.
    "bf16|tf32 batch=2 in=24 out=40 size=400 filter=2 dilation=164 pad=0|2",
    "bf16 batch=2 in=40 out=48 size=301 filter=3 pad=4 dilation=4 bias gelu_tanh",
    "tf32 batch=2 in=16 out=24 size=5x6x7 filter=3 stride=1x2x1 pad=1",
    // Float32 in thirds: runs of channels, phases that lack taps, patches, and planes in units.
    "f32 nchw|nhwc batch=2 in=32 out=64 size=15x16 filter=3 stride=2 pad=1 bias relu",
    "f32 batch=3 groups=2 in=20 out=72 size=7x7 filter=3 pad=1 varying nan multiprocessors=132",
    "f32 nchw|nhwc batch=3 in=6 out=40 size=12x16 filter=3x4 stride=3x4",
    "f32 nchw|nhwc batch=3 in=3 out=32|43 size=31x29 filter=11x4 stride=4x2 pad=2x1 nan sm=90|80",
    "f32 batch=2 groups=2 in=5 out=24 size=3x9x11 filter=1x3x5 stride=1x3x2 pad=0x2x0 varying",
    "f32 batch=3 in=72 out=40 size=6x6 weight=transposed input=first|far bias gelu",
    // Few channels in float32, float64, and odd views.
    "f32|f64 batch=2 in=10 out=19 size=9x7 filter=3x2 pad=1 bias silu deterministic",
    "bf16 batch=2 in=20 out=33 size=6x7 filter=3 pad=3 input=stepped weight=padded output=broadcast",
    "f16 batch=2 in=32 out=32 size=6x8 filter=3 pad=1 input=far output=far",
    // Images of NaN between clean ones, where padding and folded taps could let them through.
    "bf16 batch=3 in=32 out=64 size=11x10 filter=3x2 stride=2x1 pad=1x0 relu nan",
    // Too few tiles for the GPU, so sums are split.
    "bf16 batch=4 in=136 out=40 size=7x7 filter=3 pad=1 bias relu multiprocessors=132",
    // Long enough for a roll call, at which the stand-in has some blocks absent.
    "bf16 nchw|nhwc batch=9 in=64 out=64 size=60x61 filter=3 pad=1 multiprocessors=6",
    // Before Hopper: gathered, copied and packed; with phases that lack taps; folded, merged and split.
    "bf16|tf32 nchw|nhwc batch=3 in=40 out=136 size=13x11 filter=3 pad=1 bias relu sm=80",
    "f16 nhwc batch=3 in=72 out=24 size=15x18 filter=3x1 stride=2 pad=1x0 varying nan sm=89",
    "bf16 batch=2 in=3 out=40 size=30x28 filter=7 stride=2 pad=3 bias sm=89",
    "bf16 nhwc batch=2 groups=4 in=8 out=16 size=3x9x10 filter=2x3x3 pad=1 input=far sm=80",
    "tf32 nchw|nhwc batch=4 in=136 out=40 size=7x7 filter=1 bias sm=89 multiprocessors=108",
    // Before Hopper, as products: stages that span taps, phases with no taps, volumes, and copies.
    "bf16|tf32 nhwc batch=5 in=72 out=136 size=8x7 filter=3 stride=1|2 pad=1 weight=first|last nan sm=80",
    "f16|tf32 nhwc batch=9 in=40 out=72 size=20x31 filter=2x1 stride=3x2 pad=3x0 dilation=2x1 sm=89",
    "f16 nhwc batch=3 in=48 out=104 size=5x7x8 filter=3x2x4 stride=2x1x2 pad=1x0x1 varying sm=80",
    "bf16|tf32 batch=3 in=58 out=72 size=9x7 filter=3x2 pad=1x2 weight=first|transposed sm=80",
];

const PRODUCTS: &[&str] = &[
    "linear|gated bf16|tf32 rows=300 columns=328 depth=200 bias up_bias silu",
    "linear|gated f16 rows=130 columns=203 depth=77 bias gelu saves",
    "gated bf16 rows=140 columns=136 depth=136 up_bias relu saves weight=padded",
    // Few rows.
    "linear|gated bf16 rows=1|5 columns=203 depth=1096 bias silu",
    "gated f32 rows=3 columns=70 depth=333 gelu_tanh saves",
    "linear|gated bf16 rows=40 columns=360 depth=520 silu",
    // The products of a backward pass.
    "linear bf16|tf32 rows=200 columns=136 depth=168 input=first|transposed weight=transposed",
    "linear f16 rows=67 columns=131 depth=99 input=transposed weight=first|transposed",
    "linear f32 rows=200 columns=77 depth=168 input=transposed weight=transposed nan",
    // Two blocks share a tile: with few rows, with rows that one consumer takes, and swapped.
    "linear bf16|tf32 rows=3|130 columns=200 depth=1096 weight=first|transposed multiprocessors=8",
    // Panels of half lines.
    "linear bf16 rows=500 columns=160|480 depth=1096 input=transposed weight=transposed multiprocessors=22",
    // Views.
    "gated bf16 rows=70 columns=72 depth=128 input=shifted up=transposed",
    "linear bf16 rows=66 columns=72 depth=33 input=padded|broadcast weight=shifted,stepped",
    "linear bf16 rows=2|70 columns=72 depth=64 input=far weight=far",
    "linear|gated f32|f64 rows=75 columns=83 depth=61 bias silu deterministic",
    "gated f32 rows=40|300 columns=136 depth=520 bias up_bias gelu saves multiprocessors=4|132",
    "gated bf16 rows=70 columns=96 depth=33 relu nan",
    "linear f16 rows=1 columns=1 depth=1 bias",
    "linear|gated bf16 rows=1|3 columns=45 depth=1096 scaled_rms bias silu nan",
    "linear f16|tf32 rows=2 columns=19 depth=77 rms|scaled_rms residual sm=89",
    "linear|gated bf16 rows=72 columns=136 depth=2056 bias silu saves multiprocessors=132",
    // Before Hopper: each order of the factors, copies, few rows, and splits.
    "linear bf16|tf32 rows=200 columns=136 depth=168 input=first|transposed weight=first|transposed sm=80",
    "linear|gated f16 rows=131 columns=203 depth=77 bias gelu saves nan sm=89",
    "gated bf16 rows=5|70 columns=136 depth=1096 up_bias silu weight=far sm=80 multiprocessors=108",
];

/// Each way to finish a tile, with each kind of step.
const FUSIONS: &[&str] = &[
    "forward bf16|tf32 nchw|nhwc batch=3 in=40 out=72 size=13x12 filter=3 pad=1 bias residual relu6",
    "forward f16 nhwc batch=3 in=72 out=136 size=9x7 bias steps=norm|norm_residual|statistics",
    "forward bf16 nhwc batch=5 in=64 out=32|200 size=14x15 filter=3 pad=1 steps=norm|statistics",
    "forward bf16 nhwc batch=2 groups=4 in=32 out=32 size=9x10 filter=3 pad=1 steps=statistics",
    "forward bf16 batch=2 in=24 out=40 size=200|201 filter=3 pad=1 steps=leaky_twin|norm_residual",
    "forward bf16 nhwc batch=3 in=40 out=48 size=9x7 filter=3 steps=image_statistics|excite|wide",
    "forward bf16 nhwc batch=3 in=16 out=32 size=92x95 filter=1|3 steps=image_statistics|excite",
    "input_grad f16 nhwc batch=2 in=24 out=64 size=91x95 filter=3 stride=2 pad=1 steps=excite",
    "forward bf16|f32 nchw|nhwc batch=3 groups=24 size=14x15 filter=3 pad=1 steps=statistics",
    "forward f32|f64 nchw|nhwc batch=2 in=20 out=19 size=9x7 filter=3 steps=norm_residual",
    "forward bf16 nchw|nhwc batch=3 groups=24 size=14x14 filter=3 pad=1 residual sigmoid",
    "input_grad bf16|tf32 nhwc batch=5 in=72 out=136 size=21x20 filter=3 stride=1|2 pad=1 steps=backward",
    "input_grad bf16 nhwc batch=5 in=136 out=64 size=91x95 stride=1|2 steps=backward|excite \
     multiprocessors=12",
    "input_grad bf16 nchw|nhwc batch=2 in=40 out=24 size=11x16 stride=2 steps=affine|backward",
    "input_grad f32 batch=3 in=6 out=40 size=12x16 filter=3x4 stride=3x4 steps=affine",
    "input_grad f16 nhwc batch=2 groups=16 size=9x12 filter=3 stride=2 pad=1 steps=backward",
    "forward|input_grad|weight_grad bf16 nchw|nhwc batch=2 in=32 out=40 size=9x8 filter=3 pad=1 \
     prologue=affine",
    "forward f16 batch=2 in=24 out=40 size=200 filter=5 pad=2 prologue=leaky",
    "forward bf16 nhwc batch=4 in=136 out=40 size=7x7 filter=3 pad=1 multiprocessors=132 \
     steps=norm_residual|statistics",
    "forward bf16 nhwc batch=3 in=1096 out=72 size=7x7|8x8 multiprocessors=6 \
     steps=norm_residual|statistics",
    "linear bf16|tf32|f32 rows=300 columns=203|328 depth=200 bias residual tanh saves",
    "linear bf16 rows=3|300 columns=328 depth=200 weight=first|transposed steps=gelu_backward",
    "linear f16 rows=140 columns=136 depth=136 weight=transposed steps=gate_backward|wide",
    "gated bf16 rows=2|140 columns=136 depth=136 up_bias steps=gate_residual",
    "forward bf16|tf32 nchw|nhwc batch=3 in=24 out=72 size=13x12 filter=3 bias residual relu6 sm=80",
    "forward bf16 nhwc batch=5 in=32 out=24|136 size=24x25 steps=norm|statistics sm=89 multiprocessors=2",
    "forward bf16 nhwc batch=2 in=16 out=32 size=92x95 steps=image_statistics|excite sm=80",
    "input_grad bf16 nhwc batch=3 in=72 out=40 size=21x20 filter=3 stride=2 pad=1 steps=backward sm=80",
    "linear bf16 rows=150 columns=203|328 depth=72 weight=transposed steps=gelu_backward|wide sm=80",
    "pointwise bf16|f32|f64 batch=3 channels=328 pixels=70 steps=backward|norm_residual|functions",
    "pointwise f16|f32 nchw|nhwc batch=3 channels=5|24 pixels=49|64 steps=excite",
    "pointwise bf16|f32 nchw batch=5 channels=6 pixels=784 steps=backward|only_sums|slopes",
    "pointwise bf16|f32 nchw batch=3|21 channels=5 pixels=257|1030 steps=backward|excite",
    "pointwise bf16|f32 nchw|nhwc batch=5 channels=24 pixels=1031 steps=only_statistics",
    "pointwise f32 channels=1|2056 pixels=400 steps=statistics multiprocessors=132",
    "pointwise bf16 channels=8 pixels=90000 steps=statistics multiprocessors=132",
];

const LAYER_CONVOLUTIONS: &[&str] = &[
    "bf16|tf32|f32|f64 batch=64 in=128 out=128 size=28x28 filter=3 pad=1 bias relu",
    "f16 nhwc batch=64 in=256 out=256 size=28x28 filter=3 stride=2 pad=1 varying",
    "bf16 batch=64 in=64 out=256 size=56x56",
    "bf16 batch=64 in=3 out=64 size=224x224 filter=7 stride=2 pad=3",
    "bf16 nchw|nhwc batch=64 groups=192 size=28x28 filter=7 pad=3 bias",
    "tf32 nhwc batch=64 groups=96 size=112x112 filter=3 stride=2 pad=1",
    "tf32 nhwc batch=64 in=256 out=512 size=14x14 filter=3 stride=2 pad=1",
    "tf32 batch=128 in=6 out=16 size=14x14 filter=5 bias relu",
];

const LAYER_PRODUCTS: &[&str] = &[
    "linear|gated bf16|tf32|f32 rows=1|2048 columns=11264 depth=4096 silu",
    "linear f16|f64 rows=64 columns=50257 depth=768 bias",
    "linear bf16|tf32 rows=4096 columns=4096 depth=2048 input=transposed weight=transposed",
];

const LAYER_FUSIONS: &[&str] = &[
    "forward bf16 nhwc batch=64 in=64 out=256 size=56x56 steps=norm_residual|statistics",
    "forward bf16 nhwc batch=64 in=64 out=64 size=56x56 filter=3 pad=1 steps=norm|statistics",
    "input_grad bf16 nhwc batch=64 in=128 out=128 size=28x28 filter=1|3 steps=backward",
    "pointwise bf16|f64 channels=11264 pixels=4096 steps=gate_backward|backward",
    "pointwise f32 nchw batch=128 channels=6 pixels=784 steps=gelu_backward",
];

const DEFAULT_DRAWS: usize = 12;

fn in_every_pass(convolutions: &[&str], products: &[&str]) -> Vec<String> {
    let convolutions = convolutions.iter().map(|case| format!("{PASSES} {case}"));
    convolutions.chain(products.iter().map(|&case| case.to_owned())).collect()
}

/// Small enough for the reference, and for the stand-in.
pub fn ragged() -> Vec<String> {
    let fusions = FUSIONS.iter().map(|&case| case.to_owned());
    [in_every_pass(CONVOLUTIONS, PRODUCTS), fusions.collect(), drawn(0, DEFAULT_DRAWS)].concat()
}

/// Layers of real networks, which get the tiles that users run.
pub fn layers(gpu_words: &str) -> Vec<String> {
    let cases = in_every_pass(LAYER_CONVOLUTIONS, LAYER_PRODUCTS).into_iter();
    let cases = cases.chain(LAYER_FUSIONS.iter().map(|&case| case.to_owned()));
    cases.map(|case| format!("{case} {gpu_words}")).collect()
}

pub fn drawn(seed: u64, count: usize) -> Vec<String> {
    let mut draw = Draw(Rng::with_seed(seed));
    (0..count).map(|i| if i % 3 == 2 { draw.product() } else { draw.convolution() }).collect()
}

struct Draw(Rng);

impl Draw {
    /// Picks one alternative of each word, and leaves out the empty ones.
    fn pick(&mut self, pattern: &str) -> String {
        let words = pattern.split_whitespace().filter_map(|word| {
            self.0.choice(word.split('|').collect::<Vec<_>>()).filter(|word| !word.is_empty())
        });
        words.collect::<Vec<_>>().join(" ")
    }

    /// Half are multiples of 8, which the fastest paths ask for.
    fn extent(&mut self, most: usize) -> usize {
        let extent = self.0.usize(1..=most);
        if self.0.bool() { extent.next_multiple_of(8) } else { extent }
    }

    fn switches(&mut self, tensors: &[&str]) -> String {
        let mut pattern = "bf16|bf16|f16|tf32|tf32|f32|f64 bias| relu|silu|gelu|gelu_tanh|| \
            residual||| \
            varying|| sm=80|sm=89||| multiprocessors=2|multiprocessors=132||"
            .to_owned();
        for tensor in tensors {
            let layout = self.pick("shifted|padded|stepped|broadcast|transposed|last");
            pattern += &format!(" {tensor}={layout}||||");
        }
        self.pick(&pattern)
    }

    fn convolution(&mut self) -> String {
        let (groups, inputs, outputs) = match self.0.usize(0..6) {
            0 => (self.extent(40), 1, 1),
            1 => (self.0.usize(2..5), self.extent(12), self.extent(20)),
            2 => (1, self.0.usize(1..8), self.extent(40)),
            _ => (1, self.extent(72), self.extent(140)),
        };
        let (rank, most) = [(1, 200), (2, 20), (2, 20), (2, 20), (3, 6)][self.0.usize(0..5)];
        let axes: Vec<_> = (0..rank).map(|_| self.axis(most)).collect();
        let [size, filter, stride, pad, dilation] = std::array::from_fn(|field| {
            axes.iter().map(|axis| axis[field].to_string()).collect::<Vec<_>>().join("x")
        });
        format!(
            "{} batch={} groups={groups} in={inputs} out={outputs} size={size} filter={filter} \
             stride={stride} pad={pad} dilation={dilation} {}",
            self.pick(&format!("{PASSES} nchw|nhwc")),
            self.0.usize(1..5),
            self.switches(&["input", "weight", "output"]),
        )
    }

    fn axis(&mut self, most: usize) -> [usize; 5] {
        let [filter, stride, dilation] =
            [[1, 2, 3, 3, 3, 5], [1, 1, 1, 1, 2, 3], [1, 1, 1, 1, 1, 2]]
                .map(|choices| choices[self.0.usize(0..6)]);
        let pad = if self.0.bool() { filter / 2 } else { self.0.usize(0..=filter) };
        let least = ((filter - 1) * dilation + 1).saturating_sub(2 * pad);
        [self.extent(most).max(least), filter, stride, pad, dilation]
    }

    fn product(&mut self) -> String {
        let rows = if self.0.bool() { self.0.usize(1..20) } else { self.extent(300) };
        format!(
            "{} rows={rows} columns={} depth={} {}",
            self.pick("linear|gated up_bias| saves||"),
            self.extent(300),
            self.extent(400),
            self.switches(&["input", "weight"]),
        )
    }
}
