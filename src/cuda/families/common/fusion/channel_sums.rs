//! A fusion's sums: the parts that a kernel leaves, and `common/fusion/finish_sums.cu`.

use crate::cuda::families::common::target::{Target, type_name};
use crate::cuda::program::{Buffer, Grid, Launch, LaunchBuilder, Program};
use crate::problem::{DType, Extent, Fusion, Numerics, Operand, SideTensor, Step};

/// `[images][parts][sums][channels]` in the workspace.
#[derive(Debug, Clone, Copy)]
pub struct ChannelSums<'a> {
    fusion: &'a Fusion,
    numerics: Numerics,
    buffer: Buffer,
    images: usize,
    parts: usize,
    channels: usize,
}

impl<'a> ChannelSums<'a> {
    /// Takes no room if the fusion has no sums.
    pub fn reserve(
        program: &mut Program,
        fusion: &'a Fusion,
        numerics: Numerics,
        [images, parts, channels]: [usize; 3],
    ) -> Self {
        let buffer = Buffer::Workspace { offset: program.workspace_bytes };
        let sums = Self { fusion, numerics, buffer, images, parts, channels };
        program.reserve(sums.elements() * Self::dtype(numerics).bytes());
        sums
    }

    /// `Total` in `common/fusion/steps.cuh`.
    pub fn dtype(numerics: Numerics) -> DType {
        if numerics.dtype.bytes() == 2 { DType::Float32 } else { DType::Float64 }
    }

    pub fn elements(&self) -> usize {
        self.images * self.parts * self.targets().count() * self.channels
    }

    pub fn describe(&self, launch: &mut LaunchBuilder) {
        self.describe_lines(launch);
        launch.value("summed_images", self.images).value("summed_parts", self.parts);
    }

    fn describe_lines(&self, launch: &mut LaunchBuilder) {
        launch
            .pointer("channel_sums", type_name(Self::dtype(self.numerics)), self.buffer)
            .value("summed_channels", self.channels);
    }

    /// Appends the launches that add the parts. Sums by channel have many parts and few totals, and
    /// sums by image the reverse, so each kind has its own.
    pub fn finish(&self, program: &mut Program, target: Target) {
        for (extent, groups) in [(Extent::Channel, 1), (Extent::Image, self.images)] {
            if self.targets().any(|(_, tensor)| tensor.extent == extent) {
                program.launches.push(self.finishing(extent, groups, target));
            }
        }
    }

    fn finishing(&self, extent: Extent, groups: usize, target: Target) -> Launch {
        let file = "common/fusion/finish_sums.cu";
        let mut launch = target.launch("finish_sums", file, self.numerics, self.elements());
        let mut visits = Vec::new();
        for (sum, (place, tensor)) in self.targets().enumerate() {
            if tensor.extent == extent {
                let pointee = type_name(tensor.dtype.unwrap_or(self.numerics.dtype));
                launch.pointer(&format!("sum_{sum}"), pointee, Operand::Epilogue(place));
                visits.push(format!("visit({}, {sum}, p.sum_{sum});", visits.len()));
            }
        }
        let group_parts = self.parts * self.images / groups;
        let (lanes, slices) = match group_parts {
            0..=8 => (128, 1),
            9..=32 => (64, 4),
            33..=256 => (8, 32),
            _ => (8, 128),
        };
        let channel_tiles = self.channels.div_ceil(lanes);
        self.describe_lines(&mut launch);
        launch
            .fixed("lanes", lanes)
            .constant("SUMS", self.targets().count())
            .constant("OWN_SUMS", visits.len())
            .value("group_parts", group_parts)
            .value_divisor("channel_tiles", channel_tiles)
            .declare(format_args!(
                "template <class Visit>\n\
                 DEVICE void for_each_sum(const Params& p, Visit visit) {{ {} }}",
                visits.join(" ")
            ));
        let (blocks, threads) = (groups * visits.len() * channel_tiles, lanes * slices);
        launch.finish(Grid::new(blocks, threads, threads * size_of::<f64>()))
    }

    fn targets(&self) -> impl Iterator<Item = (u8, SideTensor)> {
        self.fusion.steps().iter().filter_map(|step| match *step {
            Step::Sum { tensor, .. } => Some((tensor, self.fusion.tensors()[usize::from(tensor)])),
            _ => None,
        })
    }
}
