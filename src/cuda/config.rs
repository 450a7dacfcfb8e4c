//! A grid as the driver takes it.

use cudarc::driver::sys::CUlaunchAttributeID::*;
use cudarc::driver::sys::{CUlaunchAttribute, CUlaunchAttributeID, CUlaunchAttributeValue, CUlaunchConfig, CUstream};

use crate::arch::Grid;

pub(super) fn with_config<T>(grid: &Grid, stream: CUstream, use_config: impl FnOnce(&CUlaunchConfig) -> T) -> T {
    let attribute =
        |id: CUlaunchAttributeID| CUlaunchAttribute { id, pad: [0; 4], value: CUlaunchAttributeValue { pad: [0; 64] } };
    let mut attributes =
        [CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION].map(attribute);
    attributes[0].value.programmaticStreamSerializationAllowed = grid.dependent.into();
    attributes[1].value.clusterDim.x = grid.cluster;
    attributes[1].value.clusterDim.y = 1;
    attributes[1].value.clusterDim.z = 1;
    use_config(&CUlaunchConfig {
        gridDimX: grid.blocks,
        gridDimY: 1,
        gridDimZ: 1,
        blockDimX: grid.threads,
        blockDimY: 1,
        blockDimZ: 1,
        sharedMemBytes: grid.shared_bytes,
        hStream: stream,
        attrs: attributes.as_mut_ptr(),
        // A card before Hopper knows neither.
        numAttrs: if grid.cluster > 1 { 2 } else { grid.dependent.into() },
    })
}
