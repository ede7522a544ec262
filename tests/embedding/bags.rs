//! Pooling, and arrays of any layout.

use tensorhold::embedding::{Bags, DType, TableConfig};
use tensorhold::ndarray::{Array2, ShapeBuilder, array};

use crate::common::message;
use crate::support::*;

#[test]
fn a_bag_is_the_weighted_sum_or_mean_of_its_rows_in_order() {
    let (ids, offsets) = (
        Vec::from_iter((0..90).map(|n| n * n % 41)),
        [0, 0, 1, 5, 5, 50, 90, 90],
    );
    let weights = random_rows(1, 1, ids.len()).into_raw_vec_and_offset().0;
    for (dim, dtype) in [1, 7, 32, 64, 100, 128]
        .map(|dim| (dim, DType::F32))
        .into_iter()
        .chain([(33, DType::F16), (64, DType::BF16)])
    {
        let (store, table) = store_with(TableConfig::new(dim).dtype(dtype));
        count(&store, &table, &Vec::from_iter(0..20));
        let (writer, snapshot) = (store.writer(0), store.snapshot());
        let bags = Bags::new(&ids, &offsets)
            .unwrap()
            .weighted(&weights)
            .unwrap()
            .mean();
        let results = [
            (writer.lookup(&table, &ids), writer.pool(&table, &bags)),
            (snapshot.lookup(&table, &ids), snapshot.pool(&table, &bags)),
        ];
        for (rows, pooled) in results {
            let (rows, mut expected) = (rows.unwrap(), Array2::<f32>::zeros((offsets.len(), dim)));
            for (mut sum, ends) in expected.outer_iter_mut().zip(offsets.windows(2)) {
                (ends[0]..ends[1]).for_each(|at| sum += &(&rows.row(at) * weights[at]));
                sum /= (ends[1] - ends[0]).max(1) as f32;
            }
            assert_eq!(pooled.unwrap(), expected, "{dim} of {dtype:?}");
        }
    }
}

#[test]
fn a_bags_gradient_goes_to_each_of_its_ids() {
    let (store, table) = store_with(counters(1));
    let bags = Bags::new(&[1, 2, 1, 3], &[0, 0, 3]).unwrap();
    let gradients = array![[100.0], [-3.0], [-5.0]];
    let mut writer = store.writer(0);
    writer
        .push_pooled(&table, &bags.mean(), gradients.view())
        .unwrap();
    writer
        .push_pooled(
            &table,
            &bags.weighted(&[10.0, 20.0, 30.0, 40.0]).unwrap(),
            gradients.view(),
        )
        .unwrap();
    writer.commit().unwrap();
    store.step().unwrap();
    let expected = (vec![1, 2, 3], array![[122.0], [61.0], [205.0]]);
    assert_eq!(store.snapshot().export(&table).unwrap(), expected);
}

#[test]
fn arrays_may_be_transposed_and_outputs_are_overwritten() {
    let (store, table) = store_with(counters(3));
    let rows = random_rows(1, 3, 2);
    let mut writer = store.writer(0);
    writer.assign(&table, &[7, 8], rows.t()).unwrap();
    writer.commit().unwrap();
    store.step().unwrap();

    let mut expected = Array2::zeros((3, 3));
    expected
        .slice_mut(tensorhold::ndarray::s![..2, ..])
        .assign(&rows.t());
    for column_major in [false, true] {
        let [mut looked_up, mut pooled] =
            [(); 2].map(|()| Array2::from_elem((3, 3).set_f(column_major), f32::NAN));
        store
            .snapshot()
            .lookup_into(&table, &[7, 8, 9], looked_up.view_mut())
            .unwrap();
        let bags = Bags::new(&[7, 8], &[0, 1, 2]).unwrap();
        store
            .writer(0)
            .pool_into(&table, &bags, pooled.view_mut())
            .unwrap();
        assert_eq!([&looked_up, &pooled], [&expected; 2]);
    }
}

#[test]
fn no_ids_and_no_bags_give_no_rows() {
    let (store, table) = store_with(counters(4));
    let (mut writer, bags) = (store.writer(0), Bags::new(&[], &[]).unwrap());
    let (rows, pooled) = (
        writer.lookup(&table, &[]).unwrap(),
        writer.pool(&table, &bags).unwrap(),
    );
    assert_eq!([rows.dim(), pooled.dim()], [(0, 4); 2]);
    writer.push(&table, &[], rows.view()).unwrap();
    writer.push_pooled(&table, &bags, pooled.view()).unwrap();
    writer.commit().unwrap();
    assert_eq!(store.step().unwrap().updated, 0);
}

#[test]
fn bad_offsets_and_weights_are_refused_with_the_cause() {
    let ids = [4, 5, 6];
    let refusals = [
        (
            Bags::new(&ids, &[]),
            "invalid offsets: there are none, for 3 ids",
        ),
        (
            Bags::new(&ids, &[1, 2]),
            "invalid offsets: the first is 1, not 0",
        ),
        (
            Bags::new(&ids, &[0, 2, 1]),
            "invalid offsets: they fall from 2 to 1 at bag 2",
        ),
        (
            Bags::new(&ids, &[0, 4]),
            "invalid offsets: the last is 4, past the 3 ids",
        ),
        (
            Bags::new(&ids, &[0]).unwrap().weighted(&[1.0]),
            "invalid weights: there are 1, for 3 ids",
        ),
        (
            Bags::new(&ids, &[0])
                .unwrap()
                .weighted(&[1.0, f32::NAN, 1.0]),
            "invalid weights: that of id 5 at position 1 is NaN",
        ),
    ];
    for (refused, expected) in refusals {
        assert_eq!(message(refused), expected);
    }
}
