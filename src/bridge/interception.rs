//! One of PyTorch's own calls, as routing sees it.

use std::cell::RefCell;
use std::ffi::c_void;

use super::ffi::{self, Frame, RawValue, ResultLayout};
use super::libtorch::Libtorch;
use super::replay::KernelCall;
use super::values::{self, torch_error};
use crate::Result;
use crate::cuda::driver::CallStream;
use crate::ops::{AtenOperator, AtenSettings, AtenSubject, Framework, IValue, Tensors};
use crate::registry::Device;
use crate::routing::{Interception, Subject};

pub struct AtenCall<'a> {
    frame: &'a Frame,
    operator: &'static AtenOperator,
    arguments: &'a [RawValue<'a>],
    settings: AtenSettings,
    call: KernelCall,
    /// Empty unless Naiad has run it.
    pub results: RefCell<Tensors>,
}

impl<'a> AtenCall<'a> {
    /// # Safety
    /// The arguments' tensors must be live for `'a`, and the frame that of their interception.
    #[inline]
    pub unsafe fn new(
        frame: &'a Frame,
        (index, operator): (usize, &'static AtenOperator),
        arguments: &'a [RawValue<'a>],
    ) -> Result<Self> {
        let state = ffi::aten_state(frame);
        let precision = Libtorch::without_call(frame).precision()?;
        let settings = AtenSettings {
            device: u8::try_from(state.gpu).map_or(Device::Cpu, Device::Cuda),
            precision,
            release: state.release,
            cudnn_enabled: state.cudnn_enabled,
            cudnn_benchmark: ffi::tunes(),
            mkldnn_enabled: state.mkldnn_enabled,
            threads: state.threads,
        };
        // Negative, unlike the numbers of Naiad's own operators.
        let head = KernelCall::head(precision, !(index as i64));
        let flags = [settings.cudnn_enabled, settings.cudnn_benchmark, settings.mkldnn_enabled];
        let rest =
            flags.into_iter().fold(state.threads as i64, |it, flag| it << 1 | i64::from(flag));
        // SAFETY: passed on to the caller.
        let call = unsafe { KernelCall::of_raw(&[head, rest], frame, arguments) }?;
        Ok(Self { frame, operator, arguments, settings, call, results: RefCell::default() })
    }

    fn compute(&self, may_tune: bool) -> Result<Tensors> {
        let framework = Libtorch { may_tune, ..Libtorch::without_call(self.frame) };
        if let Some(results) = framework.replay(&self.call)? {
            return Ok(results);
        }
        ffi::stay_below_autograd(self.frame, true);
        let (operator, values) = (&self.operator.operator, &self.values()?[..]);
        self.call.record(|journal| {
            let (call, journal) = (Some((operator, values)), Some(journal));
            operator.invoke(&Libtorch { call, journal, ..framework }, values, false)
        })
    }

    fn values(&self) -> Result<Vec<IValue<'a>>> {
        // SAFETY: the caller of `new` vouches for the tensors.
        let mut values = unsafe { values::read_all(self.frame, self.arguments) }?;
        if self.operator.is_convolution {
            values.push(match ffi::result_layout(self.frame) {
                ResultLayout::Unknown => IValue::None,
                layout => IValue::Int((layout == ResultLayout::ChannelsLast).into()),
            });
        }
        Ok(values)
    }
}

impl Interception for AtenCall<'_> {
    fn signature(&self) -> &[i64] {
        self.call.signature()
    }

    fn subject(&self) -> Result<Box<dyn Subject>> {
        Ok(Box::new(AtenSubject::new(self.operator, self.settings, &self.values()?)))
    }

    fn stream(&self) -> Result<CallStream<'_>> {
        let stream = ffi::stream(self.frame).map_err(torch_error)?;
        // SAFETY: it is libtorch's current stream, which outlasts a call that is made on it.
        Ok(unsafe { CallStream::new(stream as *mut c_void) })
    }

    fn run_pytorch(&self) -> Result<()> {
        ffi::stay_below_autograd(self.frame, false);
        ffi::run_pytorch(self.frame).map_err(torch_error)
    }

    fn run_naiad(&self, may_tune: bool) -> Result<()> {
        ffi::hold_device(self.frame).map_err(torch_error)?;
        self.results.replace(self.compute(may_tune).inspect_err(|_| ffi::forget_exception())?);
        Ok(())
    }
}
