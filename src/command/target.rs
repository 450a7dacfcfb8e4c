//! Memory and a clock on the device that `run` uses.

use std::sync::Arc;
use std::time::Instant;

use cudarc::driver::sys::{CUevent_flags, CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr};

use crate::cuda::Stream;

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const ROUNDS: usize = 5;
/// Of a product's tensors: as they are made, as the CPU context has them, and as they are read back.
pub const HOST_COPIES: usize = 3;

pub enum Target {
    Cpu,
    Gpu(Arc<CudaStream>),
}

pub enum Buffer {
    Host(Vec<u32>),
    Device(CudaSlice<u8>),
}

impl Target {
    pub fn new(device: Option<u32>) -> Result<Self> {
        let Some(device) = device else { return Ok(Self::Cpu) };
        let context = CudaContext::new(device as usize)?;
        // SAFETY: everything here runs on one stream.
        unsafe { context.disable_event_tracking() };
        Ok(Self::Gpu(context.new_stream()?))
    }

    /// The inputs are made on the host, so they must fit there too.
    pub fn free_bytes(&self) -> Result<usize> {
        // SAFETY: sysconf takes no pointers.
        let host =
            unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) * libc::sysconf(libc::_SC_PAGESIZE) } as usize / HOST_COPIES;
        match self {
            Self::Cpu => Ok(host),
            Self::Gpu(_) => Ok(cudarc::driver::result::mem_get_info()?.0.min(host)),
        }
    }

    pub fn upload(&self, bytes: &[u8]) -> Result<Buffer> {
        let word = |chunk: &[u8]| u32::from_le_bytes(std::array::from_fn(|i| chunk.get(i).copied().unwrap_or(0)));
        match self {
            Self::Gpu(stream) if !bytes.is_empty() => Ok(Buffer::Device(stream.clone_htod(bytes)?)),
            _ => Ok(Buffer::Host(bytes.chunks(4).map(word).collect())),
        }
    }

    /// The median seconds that `work` takes. On a GPU it is replayed from a graph, which leaves out the host's share.
    pub fn time(&self, work: impl Fn(Stream) -> Result<()>) -> Result<f64> {
        let Self::Gpu(stream) = self else {
            let start = Instant::now();
            return work(Stream::DEFAULT).map(|()| start.elapsed().as_secs_f64());
        };
        stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
        work(Stream(stream.cu_stream().cast()))?;
        let graph = stream
            .end_capture(CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH)?
            .ok_or("the graph is empty")?;
        let now = || stream.record_event(Some(CUevent_flags::CU_EVENT_DEFAULT));
        let round = |_| -> Result<f64> {
            graph.launch()?;
            let start = now()?;
            graph.launch()?;
            Ok(f64::from(start.elapsed_ms(&now()?)?) / 1e3)
        };
        let mut seconds = (0..ROUNDS).map(round).collect::<Result<Vec<_>>>()?;
        seconds.sort_by(f64::total_cmp);
        Ok(seconds[ROUNDS / 2])
    }
}

impl Buffer {
    pub fn address(&mut self) -> usize {
        match self {
            Self::Host(words) => words.as_mut_ptr() as usize,
            Self::Device(slice) => slice.device_ptr(slice.stream()).0 as usize,
        }
    }

    pub fn download(&self) -> Result<Vec<u8>> {
        match self {
            Self::Host(words) => Ok(words.iter().flat_map(|word| word.to_le_bytes()).collect()),
            Self::Device(slice) => {
                let bytes = slice.stream().clone_dtoh(slice)?;
                slice.stream().synchronize()?;
                Ok(bytes)
            }
        }
    }
}
