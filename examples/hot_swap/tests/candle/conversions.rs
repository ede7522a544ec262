//! Element types, shapes and layouts, on the way to candle and back.

use candle_core::{DType, Device, Var, WithDType};
use tensorhold::half::{bf16, f16};
use tensorhold::ndarray::{Array1, ArrayD, arr0, arr1, array, s};
use tensorhold::{Device as _, Element, Tensor};

use crate::{CPU, assert_refused, holding, weights};

const SHARED_TYPES: [DType; 9] = [
    DType::F16,
    DType::BF16,
    DType::F32,
    DType::F64,
    DType::I16,
    DType::I32,
    DType::I64,
    DType::U8,
    DType::U32,
];

fn uploaded<T: WithDType>(tensor: impl Into<Tensor>) -> Vec<T> {
    let replica = CPU.upload(&tensor.into()).unwrap();
    replica.flatten_all().unwrap().to_vec1().unwrap()
}

fn requested<T: WithDType>(tensor: impl Into<Tensor>) -> candle_core::Result<Vec<T>> {
    let weights = weights(&holding(Device::Cpu, tensor), T::DTYPE);
    weights.get_unchecked("w")?.flatten_all()?.to_vec1()
}

#[test]
fn every_shared_type_goes_there_and_back() {
    fn check<T: Element + WithDType>(values: [T; 2]) {
        let tensor = Tensor::from(arr1(&values));
        let replica = CPU.upload(&tensor).unwrap();
        assert_eq!(replica.to_vec1::<T>().unwrap(), values);
        assert_eq!(Tensor::try_from(&replica).unwrap(), tensor);
    }
    check([f16::MIN, f16::MIN_POSITIVE_SUBNORMAL]);
    check([bf16::MIN, bf16::MIN_POSITIVE_SUBNORMAL]);
    check([f32::MIN, f32::EPSILON]);
    check([f64::MIN, f64::EPSILON]);
    check([i16::MIN, i16::MAX]);
    check([i32::MIN, i32::MAX]);
    check([i64::MIN, i64::MAX]);
    check([0, u8::MAX]);
    check([0, u32::MAX]);
}

#[test]
fn a_nan_and_a_negative_zero_keep_their_bits() {
    let bits = [0x7fc0_1234, 0x8000_0000];
    let replica = CPU.upload(&arr1(&bits.map(f32::from_bits)).into()).unwrap();
    let back = Tensor::try_from(&replica).unwrap();
    assert_eq!(
        back.view().unwrap().mapv(f32::to_bits),
        arr1(&bits).into_dyn()
    );
}

#[test]
fn types_that_candle_lacks_keep_their_values() {
    assert_eq!(uploaded::<u8>(array![true, false]), [1, 0]);
    assert_eq!(uploaded::<i16>(array![i8::MIN, i8::MAX]), [-128, 127]);
    assert_eq!(uploaded::<u32>(array![u16::MAX]), [65_535]);
    assert_eq!(uploaded::<i64>(array![u64::MAX >> 1]), [i64::MAX]);
}

#[test]
fn what_candle_cannot_hold_is_refused_by_name() {
    let large = requested::<i64>(array![1_u64 << 63]);
    assert_refused(large, &["`w`", "i64 cannot hold 9223372036854775808"]);
    assert_refused(requested::<u8>(array![String::new()]), &["`w`", "text"]);
}

#[test]
fn eight_bit_floats_are_refused_in_both_directions() {
    let small = candle_core::Tensor::zeros(2, DType::F8E4M3, CPU).unwrap();
    assert_refused(Tensor::try_from(&small), &["f8e4m3"]);
    let weights = weights(&holding(Device::Cpu, array![1e9_f32]), DType::F8E4M3);
    assert_refused(weights.get(1, "w"), &["`w`", "f8e4m3"]);
}

#[test]
fn any_shared_type_can_be_asked_for_as_any_other() {
    let as_type = |dtype| {
        let values = candle_core::Tensor::new(&[0_u8, 1, 200], CPU).unwrap();
        Tensor::try_from(&values.to_dtype(dtype).unwrap()).unwrap()
    };
    for stored in SHARED_TYPES {
        let holder = holding(Device::Cpu, as_type(stored));
        for wanted in SHARED_TYPES {
            let lent = weights(&holder, wanted).get(3, "w").unwrap();
            assert_eq!(
                Tensor::try_from(&lent).unwrap(),
                as_type(wanted),
                "{stored:?}"
            );
        }
    }
}

#[test]
fn floats_round_but_do_not_overflow() {
    let rounded = requested::<f16>(array![0.1, 1e-30, f32::NEG_INFINITY]).unwrap();
    assert_eq!(rounded, [f16::from_f32(0.1), f16::ZERO, f16::NEG_INFINITY]);
    assert!(requested::<bf16>(array![f64::NAN]).unwrap()[0].is_nan());

    assert_refused(
        requested::<f16>(array![7e4_f32]),
        &["`w`", "f16 cannot hold 70000"],
    );
    assert_refused(requested::<f16>(array![bf16::MAX]), &["f16 cannot hold"]);
    assert_refused(requested::<bf16>(array![f32::MAX]), &["bf16 cannot hold"]);
    assert_refused(
        requested::<f32>(array![-1e300]),
        &["f32 cannot hold -1e300"],
    );
}

#[test]
fn integers_do_not_wrap_round_or_saturate() {
    assert_refused(
        requested::<u32>(array![-1_i32]),
        &["`w`", "u32 cannot hold -1"],
    );
    assert_refused(requested::<u8>(array![256_i64]), &["u8 cannot hold 256"]);
    assert_refused(requested::<f32>(array![16_777_217_i32]), &["16777217"]);
    assert_refused(requested::<f64>(array![i64::MAX]), &["f64 cannot hold"]);
    for float in [0.5, f64::NAN, f64::INFINITY, 2_f64.powi(63)] {
        assert_refused(requested::<i64>(array![float]), &["i64 cannot hold"]);
    }
}

#[test]
fn a_value_that_does_not_fit_is_found_anywhere_in_a_long_tensor() {
    for position in [65_535, 65_536, 139_999] {
        let mut values = Array1::<i32>::zeros(140_000);
        values[position] = 300;
        assert_refused(requested::<u8>(values), &["u8 cannot hold 300"]);
    }
}

#[test]
fn any_layout_arrives_in_row_major_order() {
    let matrix = || array![[1, 2, 3], [4, 5, 6]];
    assert_eq!(
        uploaded::<i32>(matrix().reversed_axes()),
        [1, 4, 2, 5, 3, 6]
    );
    assert_eq!(
        uploaded::<i32>(matrix().slice_move(s![.., ..;-2])),
        [3, 1, 6, 4]
    );
    assert_eq!(uploaded::<i32>(matrix().slice_move(s![1.., ..])), [4, 5, 6]);
}

#[test]
fn any_layout_comes_back_in_row_major_order() -> anyhow::Result<()> {
    let matrix = candle_core::Tensor::new(&[[1, 2], [3, 4]], CPU)?;
    let row = matrix.narrow(0, 1, 1)?;
    for (view, expected) in [
        (matrix.t()?, array![[1, 3], [2, 4]]),
        (matrix.narrow(1, 1, 1)?, array![[2], [4]]),
        (row.broadcast_as((2, 2))?, array![[3, 4], [3, 4]]),
        (row, array![[3, 4]]),
    ] {
        assert_eq!(Tensor::try_from(&view)?, expected.into());
    }
    Ok(())
}

#[test]
fn scalars_and_empty_tensors_keep_their_shapes() -> anyhow::Result<()> {
    for shape in [&[][..], &[0], &[2, 0, 3], &[1, 1]] {
        let holder = holding(Device::Cpu, ArrayD::from_elem(shape, 7_f32));
        let same = weights(&holder, DType::F32).get(shape, "w")?;
        assert_eq!(
            Tensor::try_from(&same)?,
            ArrayD::from_elem(shape, 7_f32).into()
        );
        let cast = weights(&holder, DType::U8).get(shape, "w")?;
        assert_eq!(
            Tensor::try_from(&cast)?,
            ArrayD::from_elem(shape, 7_u8).into()
        );
    }
    assert_refused(requested::<u8>(arr0(-1)), &["u8 cannot hold -1"]);
    Ok(())
}

#[test]
fn a_stored_variable_does_not_follow_its_optimiser() -> anyhow::Result<()> {
    let variable = Var::new(&[1_f32], CPU)?;
    let stored = Tensor::try_from(variable.as_tensor())?;
    variable.set(&candle_core::Tensor::new(&[2_f32], CPU)?)?;
    assert_eq!(stored, array![1_f32].into());
    Ok(())
}
