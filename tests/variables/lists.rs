//! Lists of tensors.

use tensorhold::ndarray::{Array, Array2, Array3, ArrayD, Axis, ShapeBuilder, arr0, array, s};
use tensorhold::{Element, Error, Result, Tensor, TensorList};

use crate::common::{message, scalar};
use crate::fixtures::{is_last_handle, square};

/// Checks that unstacking along each axis and stacking again moves that axis to the front.
fn assert_round_trips<T: Element>(array: ArrayD<T>) -> Result<()> {
    let tensor = Tensor::from(array);
    for (axis, &len) in tensor.shape().iter().enumerate() {
        let list = TensorList::new();
        list.unstack(&tensor, axis)?;
        assert_eq!((list.len(), list.nbytes()), (len, tensor.nbytes()));

        let mut order = Vec::from_iter(0..tensor.shape().len());
        order[..=axis].rotate_right(1);
        let stacked = list.stack()?;
        assert_eq!(stacked, tensor.view::<T>()?.permuted_axes(order).into());
        assert!(stacked.view::<T>()?.is_standard_layout());
    }
    Ok(())
}

#[test]
fn a_write_may_leave_a_gap_which_cannot_be_stacked() -> Result<()> {
    let (list, row) = (
        TensorList::new(),
        Tensor::from(Array2::<f32>::ones((1, 10))),
    );
    list.write(1, row.clone())?;
    assert_eq!((list.len(), list.read(1)?), (1, row));
    assert!(!list.contains(0));
    for refused in [list.read(0), list.stack(), list.pick(&[1, 0])] {
        assert!(matches!(refused, Err(Error::Unwritten { position: 0, .. })));
    }
    Ok(())
}

#[test]
fn unstacking_and_stacking_gives_the_input() -> Result<()> {
    let input = Array2::from_shape_fn((10, 10), |(row, column)| (row * 10 + column + 1) as f32);
    assert_round_trips(input.into_dyn())
}

#[test]
fn any_type_shape_and_memory_order_can_be_unstacked() -> Result<()> {
    let count = |(a, b, c)| (a * 100 + b * 10 + c) as i32;
    for shape in [(2, 3, 4), (1, 3, 1), (3, 1, 2), (2, 0, 3)] {
        let mut fortran = Array3::from_shape_fn(shape.f(), count);
        assert_round_trips(fortran.clone().into_dyn())?;
        fortran.invert_axis(Axis(1));
        assert_round_trips(fortran.into_dyn())?;
    }
    let whole = Array3::from_shape_fn((4, 4, 4), count);
    assert_round_trips(whole.clone().slice_move(s![..;2, 1.., ..;-3]).into_dyn())?;
    assert_round_trips(whole.slice_move(s![.., 2..2, ..]).into_dyn())?;
    assert_round_trips(array![true, false].into_dyn())?;
    assert_round_trips(array![["a", ""], ["né", "d"]].mapv(String::from).into_dyn())
}

#[test]
fn items_in_fortran_order_stack_by_their_indexes() -> Result<()> {
    let list = TensorList::new();
    list.write(0, array![[1, 3], [2, 4]].reversed_axes().into())?;
    list.write(1, array![[5, 6], [7, 8]].into())?;
    let expected = array![[[1, 2], [3, 4]], [[5, 6], [7, 8]]];
    assert_eq!(list.stack()?, expected.into());
    Ok(())
}

#[test]
fn pick_keeps_its_order_and_an_extra_axis_counts_as_that_many_items() -> Result<()> {
    let list = TensorList::new();
    list.write(0, scalar(1))?;
    list.write(usize::MAX, array![2_i64, 3].into())?;
    assert_eq!(
        list.pick(&[usize::MAX, 0, 0])?,
        array![2_i64, 3, 1, 1].into()
    );
    assert_eq!(list.pick(&[])?, Array::<i64, _>::zeros(0).into());
    Ok(())
}

#[test]
fn a_refused_write_changes_nothing() -> Result<()> {
    let list = TensorList::new();
    list.write(0, square(2, 1.0))?;
    let before = list.clone();
    let said = message(list.write(0, square(3, 1.0)));
    assert!(
        said.contains("expected f32 [2, 2], got f32 [3, 3]"),
        "{said}"
    );
    assert!(list.write(1, Array2::<f64>::zeros((2, 2)).into()).is_err());
    assert!(list.write(1, arr0(1.0_f32).into()).is_err());
    assert!(list.unstack(&square(2, 0.0), 0).is_err());
    assert!(list.unstack(&square(2, 0.0), 2).is_err());
    assert!(list.unstack(&scalar(1), 0).is_err());
    assert_eq!((list.nbytes(), list), (16, before));
    Ok(())
}

#[test]
fn remove_returns_the_item_and_frees_its_position() -> Result<()> {
    let (list, item) = (TensorList::new(), scalar(1));
    list.write(0, scalar(0))?;
    assert_eq!(list.write(0, item.clone())?, Some(scalar(0)));
    assert_eq!(list.remove(0)?.id(), item.id());
    assert!(list.remove(0).is_err() && is_last_handle(item));
    assert_eq!((list.len(), list.nbytes()), (0, 0));
    Ok(())
}

#[test]
fn a_cloned_list_keeps_type_shape_and_counter_and_is_independent() -> Result<()> {
    let list = TensorList::new();
    list.write(list.next_position(), scalar(1))?;
    let clone = list.clone();
    assert!(clone == list && clone.write(1, square(2, 0.0)).is_err());
    clone.write(clone.next_position(), scalar(2))?;
    assert_eq!(clone.stack()?, array![1_i64, 2].into());
    assert_ne!(clone, list);
    assert_eq!((list.len(), list.next_position()), (1, 1));
    Ok(())
}

#[test]
fn unstacking_an_empty_axis_fixes_and_checks_type_and_shape() -> Result<()> {
    let (list, no_rows) = (
        TensorList::new(),
        Tensor::from(Array2::<i32>::zeros((0, 3))),
    );
    assert_eq!(list.stack()?, Array::<f32, _>::zeros(0).into());
    list.unstack(&no_rows, 0)?;
    assert_eq!(list.stack()?, no_rows);
    assert!(list.unstack(&square(0, 0.0), 0).is_err());
    Ok(())
}
