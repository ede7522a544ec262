//! The shared types are `Send` and `Sync`. `tests/must_not_compile.md` has what must be refused.

use std::panic::{RefUnwindSafe, UnwindSafe};

use tensorhold::*;

const fn shared<T: Send + Sync + ?Sized>() {}

/// Compiles only if the bounds hold for every choice of the parameters.
const fn all_are_shared<D: Device, T: Float, E: Send + Sync>() {
    shared::<(Tensor, TensorId, DType, Error, BufferPool, PoolStats)>();
    shared::<(Host, Replication, DeviceLocal<D>)>();
    shared::<(
        ConcurrentHolder<D>,
        SupplierHolder<D>,
        Snapshot<D>,
        Reader<'_, D>,
    )>();
    shared::<dyn Holder>();
    shared::<(AveragingProxy<T>, TableSnapshot<T>, Combine<T>)>();
    shared::<(
        Writer<'_, T>,
        Rows<'_, T>,
        Round,
        RoundOutcome<E, T, 1>,
        RoundStats,
    )>();
    shared::<(DependencyMap<E>, Group, Removed<E>)>();
    shared::<(
        VariableSpace,
        VariableProxy,
        Variable,
        VariableKey<'_>,
        Usage,
    )>();
    shared::<(Stash, FlowPath, NodeState, FrameState, TensorList)>();
}

const _: () = all_are_shared::<Host, f32, u8>();

/// A panic spoils none of these, so `catch_unwind` takes them as they are.
const _: () = {
    const fn survives_panics<T: UnwindSafe + RefUnwindSafe>() {}
    survives_panics::<(ConcurrentHolder, SupplierHolder, Snapshot, DeviceLocal)>();
    survives_panics::<(AveragingProxy, DependencyMap<u8>, VariableProxy, BufferPool)>();
};
