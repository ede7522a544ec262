//! What a builder lends, and when a tensor is converted again.

use anyhow::Result;
use candle_core::{DType, Device, Error};
use tensorhold::candle_0_11::{Cast, var_builder};
use tensorhold::half::{bf16, f16};
use tensorhold::ndarray::array;
use tensorhold::{ConcurrentHolder, Holder, Replication};

use crate::{CPU, assert_refused, holding, weights};

#[test]
fn only_a_changed_tensor_is_converted_again() -> Result<()> {
    let holder = holding(Device::Cpu, array![1_f32]);
    holder.set("b", array![2_f32].into())?;
    let before = weights(&holder, DType::F32);
    let (w, b) = (before.get(1, "w")?, before.get(1, "b")?);

    holder.set("b", array![3_f32].into())?;
    let after = weights(&holder, DType::F32);
    assert_eq!(after.get(1, "w")?.id(), w.id());
    assert_ne!(after.get(1, "b")?.id(), b.id());
    assert_eq!(after.get(1, "b")?.to_vec1::<f32>()?, [3.0]);
    Ok(())
}

#[test]
fn a_builder_keeps_its_instant_and_outlives_the_holder() -> Result<()> {
    let holder = holding(Device::Cpu, array![1_f32]);
    let weights = weights(&holder, DType::F32);
    holder.set_all([("w", array![2_f32].into()), ("b", array![2_f32].into())])?;
    drop(holder);
    assert_eq!(weights.get(1, "w")?.to_vec1::<f32>()?, [1.0]);
    assert!(weights.contains_tensor("w") && !weights.contains_tensor("b"));
    Ok(())
}

#[test]
fn a_cast_is_made_once_for_all_builders() -> Result<()> {
    let holder = holding(Cast::new(DType::F32, CPU), array![bf16::ONE]);
    let lend = || weights(&holder, DType::F32).get(1, "w");
    assert_eq!(lend()?.id(), lend()?.id());
    assert_eq!(lend()?.to_vec1::<f32>()?, [1.0]);
    Ok(())
}

#[test]
fn a_cast_leaves_integers_alone() -> Result<()> {
    let holder = holding(Cast::new(DType::F16, CPU), array![100_001_i64]);
    assert_eq!(holder.get_on(0, "w")?.to_vec1::<i64>()?, [100_001]);
    Ok(())
}

#[test]
fn a_wider_request_gets_the_stored_values_not_the_rounded_replica() -> Result<()> {
    let holder = holding(Cast::new(DType::F16, CPU), array![0.1_f32]);
    let weights = weights(&holder, DType::F16);
    assert_eq!(weights.get(1, "w")?.to_vec1::<f16>()?, [f16::from_f32(0.1)]);
    assert_eq!(
        weights.to_dtype(DType::F32).get(1, "w")?.to_vec1::<f32>()?,
        [0.1]
    );
    Ok(())
}

#[test]
fn an_eager_cast_that_overflows_publishes_nothing() {
    let holder = ConcurrentHolder::with_devices([Cast::new(DType::F16, CPU)], Replication::Eager);
    let batch = [
        ("fine", array![1_f32].into()),
        ("large", array![1e6_f32].into()),
    ];
    assert_refused(holder.set_all(batch), &["`large`", "f16 cannot hold"]);
    assert!(holder.is_empty());
}

#[test]
fn the_number_chooses_whose_replicas_are_lent() -> Result<()> {
    let holder = ConcurrentHolder::with_devices([Device::Cpu, Device::Cpu], Replication::Lazy);
    holder.set("w", array![1_f32].into())?;
    let lend = |number| var_builder(&holder.snapshot(), number, DType::F32, CPU).get(1, "w");
    assert_eq!(lend(1)?.id(), holder.get_on(1, "w")?.id());
    assert_ne!(lend(1)?.id(), lend(0)?.id());
    assert_refused(lend(2), &["there is no device 2"]);
    Ok(())
}

#[test]
fn a_missing_tensor_gets_candles_error_with_the_whole_name() {
    let weights = weights(&holding(Device::Cpu, array![1_f32]), DType::F32);
    let error = weights.pp("layer").get(1, "w").unwrap_err();
    assert!(matches!(error, Error::CannotFindTensor { path } if path == "layer.w"));
}

#[test]
fn a_wrong_shape_is_refused_even_with_the_right_number_of_elements() {
    let weights = weights(&holding(Device::Cpu, array![[1_f32, 2.0]]), DType::F32);
    assert_refused(weights.get((2, 1), "w"), &["`w`", "[2, 1]", "[1, 2]"]);
    assert_refused(weights.get(2, "w"), &["`w`", "[2]", "[1, 2]"]);
}

#[test]
fn a_tensor_that_no_model_asks_for_need_not_be_convertible() -> Result<()> {
    let holder = holding(Device::Cpu, array![1_f32]);
    holder.set("notes", array![String::from("second run")].into())?;
    assert_eq!(
        weights(&holder, DType::F32).get(1, "w")?.to_vec1::<f32>()?,
        [1.0]
    );
    Ok(())
}
