//! Fills in a kernel's parameters and queues it, with no allocation.

use std::ffi::c_void;
use std::mem::{self, MaybeUninit};
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::{
    self, CUlaunchAttributeID as Id, CUtensorMapDataType as MapType,
    CUtensorMapL2promotion as Promotion,
};

use super::api::call;
use super::context::{CallStream, Current};
use super::module::Module;
use crate::Result;
use crate::backend::Operands;
use crate::cuda::program::{Binding, Buffer, Grid, Launch, TensorMap};
use crate::error::require;
use crate::problem::DType;

/// CUDA's limit before 12.1.
const MAX_PARAMETER_BYTES: usize = 4096;
const MAX_MAP_RANK: usize = 5;

/// Where one run's buffers are, and its stream.
#[derive(Clone, Copy)]
pub(super) struct LaunchSite<'a> {
    /// Launches and tensor maps need a context of the GPU.
    pub _current: &'a Current,
    pub stream: CallStream<'a>,
    pub operands: &'a Operands,
    pub workspace: *mut u8,
}

impl LaunchSite<'_> {
    fn address(&self, buffer: Buffer) -> *mut c_void {
        match buffer {
            Buffer::Operand(operand) => self.operands[operand],
            Buffer::Workspace { offset } => self.workspace.wrapping_add(offset).cast(),
        }
    }
}

/// A launch whose kernel is loaded.
#[derive(Debug)]
pub(super) struct LoadedLaunch {
    pub module: Arc<Module>,
    grid: Grid,
    /// May start while the kernel before it ends.
    overlaps: bool,
    parameters: Vec<u8>,
    bindings: Vec<(usize, Binding)>,
}

impl LoadedLaunch {
    pub fn new(launch: Launch, module: Arc<Module>, overlaps: bool) -> Result<Self> {
        let Launch { grid, parameters, bindings, .. } = launch;
        require(i32::try_from(grid.blocks).is_ok(), "the grid has 2^31 blocks or more")?;
        require(parameters.len() <= MAX_PARAMETER_BYTES, "the parameters are too large")?;
        for (offset, binding) in &bindings {
            let bytes = match binding {
                Binding::Address(_) => size_of::<*mut c_void>(),
                Binding::TensorMap(_) => size_of::<sys::CUtensorMap>(),
            };
            require(offset + bytes <= parameters.len(), "a binding lies outside the parameters")?;
        }
        Ok(Self { module, grid, overlaps, parameters, bindings })
    }

    /// # Safety
    /// The site's buffers must be those that the launch's program describes.
    pub unsafe fn queue(&self, site: LaunchSite) -> Result<()> {
        let mut space = MaybeUninit::<[u128; MAX_PARAMETER_BYTES / 16]>::uninit();
        let parameters = space.as_mut_ptr().cast::<u8>();
        // SAFETY: `new` checked that all of these writes fit. The caller vouches for the buffers.
        unsafe {
            parameters.copy_from_nonoverlapping(self.parameters.as_ptr(), self.parameters.len());
            for (offset, binding) in &self.bindings {
                let field = parameters.add(*offset);
                match binding {
                    Binding::Address(buffer) => {
                        field.cast::<*mut c_void>().write_unaligned(site.address(*buffer));
                    }
                    Binding::TensorMap(map) => {
                        field.cast::<sys::CUtensorMap>().write_unaligned(encode(map, site)?);
                    }
                }
            }
            queue(&self.module, self.grid, self.overlaps, parameters.cast(), site)
        }
    }
}

/// # Safety
/// `parameters` must point to the kernel's one argument, and it must be safe to run with that.
pub(super) unsafe fn queue(
    module: &Module,
    grid: Grid,
    overlaps: bool,
    mut parameters: *mut c_void,
    site: LaunchSite,
) -> Result<()> {
    // SAFETY: all zeros is an attribute that is ignored.
    let mut attributes: [sys::CUlaunchAttribute; 2] = unsafe { mem::zeroed() };
    let mut count = 0;
    if overlaps {
        attributes[count].id = Id::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        attributes[count].value.programmaticStreamSerializationAllowed = 1;
        count += 1;
    }
    if grid.cluster > 1 {
        attributes[count].id = Id::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
        attributes[count].value.clusterDim.x = grid.cluster as u32;
        attributes[count].value.clusterDim.y = 1;
        attributes[count].value.clusterDim.z = 1;
        count += 1;
    }
    let config = sys::CUlaunchConfig {
        gridDimX: grid.blocks as u32,
        gridDimY: 1,
        gridDimZ: 1,
        blockDimX: grid.threads as u32,
        blockDimY: 1,
        blockDimZ: 1,
        sharedMemBytes: grid.shared_bytes as u32,
        hStream: site.stream.handle(),
        attrs: attributes.as_mut_ptr(),
        numAttrs: count as u32,
    };
    // The driver takes a kernel of no context in the place of a function.
    let kernel = module.kernel.cast();
    // SAFETY: the driver copies the argument before it returns. The caller vouches for the rest.
    unsafe { call!(cuLaunchKernelEx(&config, kernel, &mut parameters, ptr::null_mut())) }
}

fn encode(map: &TensorMap, site: LaunchSite) -> Result<sys::CUtensorMap> {
    fn padded<T: Copy + From<u8>>(values: &[usize], convert: fn(usize) -> T) -> [T; MAX_MAP_RANK] {
        std::array::from_fn(|index| values.get(index).map_or(T::from(0), |&value| convert(value)))
    }
    let element = match map.dtype {
        DType::Float16 => MapType::CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
        DType::Bfloat16 => MapType::CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
        DType::Float32 if map.rounds_to_tf32 => MapType::CU_TENSOR_MAP_DATA_TYPE_TFLOAT32,
        DType::Float32 => MapType::CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
        DType::Float64 => MapType::CU_TENSOR_MAP_DATA_TYPE_FLOAT64,
    };
    let mut encoded = sys::CUtensorMap { opaque: [0; 16] };
    let (rank, address) = (map.sizes.len() as u32, site.address(map.buffer));
    let sizes = padded(&map.sizes, |size| size as u64);
    let strides = padded(&map.strides, |stride| stride as u64);
    let mut tile = padded(&map.tile, |extent| extent as u32);
    let (mut lower, mut upper, mut steps) =
        ([0; MAX_MAP_RANK], [0; MAX_MAP_RANK], [1; MAX_MAP_RANK]);
    // The driver counts the lines that are skipped.
    (tile[1], steps[1]) = (tile[1] * map.line_step as u32, map.line_step as u32);
    for (i, axis) in map.windows.iter().enumerate() {
        (lower[i], upper[i], steps[1 + i]) =
            (axis.lower as i32, axis.upper as i32, axis.step as u32);
    }
    let interleave = sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE;
    let swizzle = match map.tile[0] * map.dtype.bytes() {
        32 => sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_32B,
        64 => sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_64B,
        _ => sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
    };
    let promotion = match map.unbroken_bytes() {
        ..128 => Promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_64B,
        128..256 => Promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        _ => Promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
    };
    let fill = sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE;
    // SAFETY: the arrays have the highest rank that the driver accepts, and it only reads them.
    unsafe {
        if map.windows.is_empty() {
            call!(cuTensorMapEncodeTiled(
                &mut encoded,
                element,
                rank,
                address,
                sizes.as_ptr(),
                strides.as_ptr(),
                tile.as_ptr(),
                steps.as_ptr(),
                interleave,
                swizzle,
                promotion,
                fill,
            ))
        } else {
            call!(cuTensorMapEncodeIm2col(
                &mut encoded,
                element,
                rank,
                address,
                sizes.as_ptr(),
                strides.as_ptr(),
                lower.as_ptr(),
                upper.as_ptr(),
                tile[0],
                tile[1],
                steps.as_ptr(),
                interleave,
                swizzle,
                promotion,
                fill,
            ))
        }
    }?;
    Ok(encoded)
}
