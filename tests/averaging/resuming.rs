//! From a tensor back to a table, and rounds over several tables.

use tensorhold::ndarray::{Array2, array};
use tensorhold::{AveragingProxy, Combine, Result, Round, TableSnapshot, Tensor};

use crate::common::message;

#[test]
fn a_table_goes_on_from_a_tensor_and_never_changes_it() -> Result<()> {
    let tensor = Tensor::from(array![[1.0_f32, 2.0], [3.0, 4.0]]);
    let table: AveragingProxy = TableSnapshot::try_from(tensor.clone())?.into();
    assert_eq!(Tensor::from(table.snapshot()).id(), tensor.id());
    for _ in 0..3 {
        Round::new(1)?.run([&table], |_, [table]| {
            table.writeable(1).map(|row| row[0] += 1.0)
        })?;
    }
    assert_eq!(table.snapshot().row(1)?, [6.0, 4.0]);
    assert_eq!(tensor, array![[1.0_f32, 2.0], [3.0, 4.0]].into());
    Ok(())
}

#[test]
fn any_matrix_of_the_right_type_can_be_read_by_rows() -> Result<()> {
    let rows = |tensor: Tensor| TableSnapshot::<f64>::try_from(tensor);
    assert_eq!(
        rows(array![[1.0, 2.0], [3.0, 4.0]].reversed_axes().into())?.row(0)?,
        [1.0, 3.0]
    );
    assert_eq!(
        message(rows(array![1.0].into())),
        "invalid table: expected two axes, got the shape [1]"
    );
    assert_eq!(
        message(rows(array![[1_i8]].into())),
        "the tensor holds i8 elements, not f64"
    );
    Ok(())
}

#[test]
fn an_error_in_a_round_of_several_tables_names_its_table() -> Result<()> {
    let table = |rows| AveragingProxy::new(Array2::<f32>::zeros((rows, 1))).with_rule(Combine::Sum);
    let (first, second) = (table(9), table(3).with_copy_memory_limit(4 * 136));
    let refusal = |rows: &[usize], value| {
        let round = Round::new(2).unwrap();
        message(round.run([&first, &second], |_, [_, second]| {
            rows.iter()
                .try_for_each(|&row| second.writeable(row).map(|row| row.fill(value)))
        }))
    };
    assert_eq!(
        refusal(&[4], 0.0),
        "there is no row 4 of table 1: the number of rows is 3"
    );
    assert!(refusal(&[2], f32::NAN).starts_with("the copy of row 2 of table 1 by key 0 holds"));
    assert!(refusal(&[2], f32::MAX).starts_with("the new row 2 of table 1 holds"));
    assert!(refusal(&[0, 1, 2], 0.0).contains("copies of table 1 would take 408 bytes"));
    Ok(())
}

#[test]
fn a_table_of_loaded_values_obeys_its_limits() -> Result<()> {
    let loaded = |value: f32| {
        let tensor = Tensor::from(array![[1.0], [value]]);
        TableSnapshot::try_from(tensor).map(AveragingProxy::<f32>::from)
    };
    for value in [f32::NAN, f32::INFINITY] {
        let table = loaded(value)?;
        let round = Round::new(1)?.run([&table], |_, _| Ok(()));
        for said in [
            message(round),
            message(table.writer(0)),
            message(loaded(value)?.with_norm_limit(9.0)),
        ] {
            assert!(said.contains("row 1 holds a NaN or an infinity"), "{said}");
        }
    }
    assert!(message(loaded(3.0)?.with_norm_limit(2.0)).contains("row 1 has norm 3"));
    loaded(2.0)?.with_norm_limit(2.0)?.writer(0).map(drop)
}
