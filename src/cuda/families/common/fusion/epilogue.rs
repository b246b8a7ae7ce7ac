//! The host's side of `common/fusion/epilogue.cuh`, and the launch that ends split-K.

use super::channel_sums::ChannelSums;
use super::steps::{Demands, Returned, StepsCode};
use crate::Result;
use crate::cuda::families::common::split_k::adding;
use crate::cuda::families::common::target::{Target, common_power_of_two};
use crate::cuda::program::{Buffer, LaunchBuilder, Program};
use crate::error::require;
use crate::problem::{
    ConvPass, ConvProblem, DenseShape, Extent, Fusion, MatmulProblem, Numerics, Operand,
};

/// Workspace that a call may take beyond the size of its own tensors.
const SPARE_WORKSPACE_BYTES: usize = 32 << 20;
/// More would crowd a tile's accumulators out of the registers.
const MOST_GATHERED_SUMS: usize = 4;
/// Steps that tell images apart need tiles that end with each image, and every warp's sums for
/// each. With fewer pixels that costs more than a pass over the result.
const FEWEST_IMAGE_PIXELS: usize = 8192;

/// What becomes of a problem's sums.
#[derive(Debug, Clone, Copy)]
pub struct Epilogue {
    numerics: Numerics,
    pub fusion: Fusion,
    pub demands: Demands,
    has_bias: bool,
    has_up_bias: bool,
    result: Buffer,
    /// Of the result, which is dense.
    pub elements: usize,
    /// 1 unless the steps tell images apart.
    pub images: usize,
    channels: usize,
    channel_stride: usize,
    period: usize,
    /// The size of the factors and the result.
    pub tensor_bytes: usize,
    /// The most workspace that is left to take.
    pub workspace_limit: usize,
}

impl Epilogue {
    pub fn of_matmul(matmul: &MatmulProblem) -> Self {
        let factors = (matmul.rows + matmul.products() * matmul.columns) * matmul.depth;
        Self {
            has_bias: matmul.has_bias,
            has_up_bias: matmul.has_up_bias,
            ..Self::new(matmul.numerics, &matmul.epilogue, matmul.result_shape(), factors)
        }
    }

    pub fn of_conv(conv: &ConvProblem) -> Self {
        let shapes = [conv.input_shape(), conv.weight_shape(), conv.output_shape()];
        let elements: usize = shapes.iter().map(|shape| shape.iter().product::<usize>()).sum();
        let ([images, channels, pixels @ ..], layout) = conv.layout(conv.result());
        let (pixels, channel_stride) = (pixels.iter().product(), layout.strides[1].max(1));
        let shape = DenseShape { images, channels, pixels, channels_last: layout.strides[1] == 1 };
        Self {
            has_bias: conv.has_bias,
            result: conv.result().into(),
            channels: if conv.pass == ConvPass::WeightGrad { 1 } else { channels },
            channel_stride,
            ..Self::new(conv.numerics, &conv.epilogue, shape, elements - shape.elements())
        }
    }

    fn new(numerics: Numerics, fusion: &Fusion, shape: DenseShape, factor_elements: usize) -> Self {
        let tensor_bytes = (shape.elements() + factor_elements) * numerics.dtype.bytes();
        Self {
            numerics,
            fusion: *fusion,
            demands: Demands::of(fusion, numerics.dtype),
            has_bias: false,
            has_up_bias: false,
            result: Operand::Output.into(),
            elements: shape.elements(),
            images: if fusion.has_extent(Extent::Image) { shape.images } else { 1 },
            channels: shape.channels,
            channel_stride: 1,
            period: shape.period(),
            tensor_bytes,
            workspace_limit: tensor_bytes + SPARE_WORKSPACE_BYTES,
        }
    }

    /// With the result in another buffer, from which a copy will take it.
    pub fn diverted(&self, result: Buffer, elements: usize) -> Self {
        Self { result, elements, ..*self }
    }

    /// With `bytes` of the workspace taken.
    pub fn beside(&self, bytes: usize) -> Self {
        Self { workspace_limit: self.workspace_limit.saturating_sub(bytes), ..*self }
    }

    /// Whether the sums are only rounded.
    pub fn is_plain(&self) -> bool {
        !self.has_bias && self.fusion.is_plain()
    }

    /// Whether it is best carried out on runs that lie as the result does, and not on a tensor
    /// core's fragments: it loads whole tensors, has sums or images, or stores another type.
    pub fn wants_runs(&self) -> bool {
        self.demands.loaded_bytes > 0
            || self.fusion.may_need_own_pass()
            || !self.demands.stores_alike
    }

    /// Whether its steps read nothing but the sums, with their bias.
    pub fn needs_only_sums(&self) -> bool {
        !self.wants_runs() && self.demands.terms == 0
    }

    /// Whether a kernel may take on its sums and its images.
    pub fn may_be_carried(&self) -> bool {
        let image_pixels = self.elements / self.channels / self.images;
        self.demands.sums <= MOST_GATHERED_SUMS
            && (self.images == 1 || image_pixels >= FEWEST_IMAGE_PIXELS)
    }

    /// The same for a kernel that cannot tell images apart.
    pub fn has_only_channel_sums(&self) -> bool {
        self.may_be_carried() && self.images == 1
    }

    /// The bytes of a value on its way to a run.
    pub fn staged_bytes(&self) -> usize {
        if self.fusion.rounds_first() { self.numerics.dtype.bytes() } else { self.sum_bytes() }
    }

    /// What it reads and writes beside the result.
    pub fn side_bytes(&self) -> usize {
        self.elements * (self.demands.loaded_bytes + self.demands.stored_bytes)
    }

    /// The result, and then the other tensors that it stores.
    pub fn results(&self) -> impl Iterator<Item = Buffer> {
        let tensors = self.fusion.tensors().iter().zip(0..);
        let stored = tensors.filter(|(it, _)| it.is_written && it.extent == Extent::Element);
        [self.result].into_iter().chain(stored.map(|(_, place)| Operand::Epilogue(place).into()))
    }

    /// The sums of one split.
    pub fn sums(&self) -> usize {
        self.elements * (1 + usize::from(self.fusion.is_gated()))
    }

    /// A bound on the offsets in its tensors, and in the sums of `splits` splits.
    pub fn largest_index(&self, splits: usize) -> usize {
        let gap = self.fusion.tensors().iter().map(|tensor| tensor.gap as usize).max();
        (splits * self.sums()).max(self.elements + self.elements / self.period * gap.unwrap_or(0))
    }

    /// The bytes of one sum.
    pub fn sum_bytes(&self) -> usize {
        self.numerics.dtype.bytes().max(4)
    }

    pub fn result_bytes(&self) -> usize {
        self.elements * self.numerics.dtype.bytes()
    }

    /// The most splits whose sums fit the workspace.
    pub fn most_splits(&self) -> usize {
        (self.workspace_limit / (self.sums() * self.sum_bytes())).max(1)
    }

    /// Sets aside room for the sums of `splits` splits, unless there is only one.
    pub fn reserve(&self, program: &mut Program, splits: usize) -> Result<Option<Partials>> {
        require(splits <= self.most_splits(), "the splits take too much workspace")?;
        let bytes = splits * self.sums() * self.sum_bytes();
        Ok((splits > 1).then(|| Partials { buffer: program.reserve(bytes), splits }))
    }

    /// Sets aside room for `parts` parts of its sums by channel, if it has any.
    pub fn reserve_channel_sums(&self, program: &mut Program, parts: usize) -> ChannelSums<'_> {
        ChannelSums::reserve(
            program,
            &self.fusion,
            self.numerics,
            [self.images, parts, self.channels],
        )
    }

    /// Where a kernel leaves its sums.
    pub fn sums_at(&self, partials: Option<Partials>) -> Buffer {
        partials.map_or(self.result, |partials| partials.buffer)
    }

    /// Gives a kernel what the epilogue reads. With `partials` it leaves raw sums there instead.
    pub fn describe(&self, launch: &mut LaunchBuilder, partials: Option<Partials>) {
        let Self { ref fusion, numerics: Numerics { dtype, .. }, period, .. } = *self;
        StepsCode {
            fusion,
            dtype,
            result: Returned::To(self.result),
            side: Operand::Epilogue,
            period,
        }
        .describe(launch, "Epilogue");
        launch
            .constant("HAS_BIAS", self.has_bias)
            .constant("HAS_UP_BIAS", self.has_up_bias)
            .pointer("bias", "const Element", Operand::Bias)
            .pointer("up_bias", "const Element", Operand::UpBias);
        self.describe_split(launch, partials);
    }

    /// The part of that which says where raw sums go.
    pub fn describe_split(&self, launch: &mut LaunchBuilder, partials: Option<Partials>) {
        let sum = if self.sum_bytes() == 8 { "double" } else { "float" };
        launch
            .constant("SPLIT", partials.is_some())
            .pointer("partials", sum, self.sums_at(partials))
            .value("elements", self.elements);
    }

    /// Appends the launch that adds the splits, if there are any, and applies the epilogue.
    pub fn finish(&self, program: &mut Program, partials: Option<Partials>, target: Target) {
        let Some(Partials { splits, .. }) = partials else { return };
        let vector = common_power_of_two(16 / self.sum_bytes(), [self.channels_or_elements()]);
        let (file, largest) = ("common/split_k/finish.cu", self.largest_index(splits));
        let mut launch = target.launch("finish_splits", file, self.numerics, largest);
        self.describe(&mut launch, partials);
        launch
            .constant("VECTOR", vector)
            .value_divisor("channels", self.channels)
            .value_divisor("channel_stride", self.channel_stride);
        program.launches.push(adding(launch, splits, self.elements / vector, target));
    }

    /// A divisor of the result's size, and of its period, that does not change with the batch.
    fn channels_or_elements(&self) -> usize {
        if self.channels > 1 { self.channels } else { self.elements }
    }
}

/// The sums of every split, each laid out like the result.
#[derive(Debug, Clone, Copy)]
pub struct Partials {
    buffer: Buffer,
    pub splits: usize,
}
