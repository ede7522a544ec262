//! `top_k` against sorting all rows.

use tensorhold::embedding::{DType, EmbeddingStore, Metric, Table, TableConfig};
use tensorhold::ndarray::{Array2, array};
use tensorhold::{Error, Result};

fn filled(config: TableConfig, ids: &[u64], rows: &Array2<f32>) -> Result<(EmbeddingStore, Table)> {
    let store = EmbeddingStore::new(1);
    let (table, mut writer) = (store.add_table("items", config)?, store.writer(0));
    writer.assign(&table, ids, rows.view())?;
    writer
        .commit()
        .and_then(|()| store.step())
        .map(|_| (store, table))
}

#[test]
fn it_gives_the_first_of_all_rows_in_order_with_ties_by_id() -> Result<()> {
    let mut random = fastrand::Rng::with_seed(1);
    for (dim, count, k, dtype) in [
        (1, 1, 3, DType::F32),
        (5, 9, 2000, DType::F16),
        (16, 7, 1, DType::BF16),
        (35, 70, 20, DType::F32),
    ] {
        // Small integers add up exactly, and often tie.
        let mut integers =
            |rows| Array2::from_shape_simple_fn((rows, dim), || random.i8(-2..3).into());
        let (rows, queries): (Array2<f32>, _) = (integers(1100), integers(count));
        let ids = Vec::from_iter((0..1100).map(|_| random.u64(..)));
        let (store, table) = filled(TableConfig::new(dim).dtype(dtype), &ids, &rows)?;
        let snapshot = store.snapshot();
        let mut writer = store.writer(0);
        writer.remove(&table, &ids[..500])?;
        writer.commit().and_then(|()| store.step())?;

        let exclude = Vec::from_iter((0..count).map(|query| &ids[query..11 * query]));
        let top = snapshot.top_k(&table, queries.view(), k, Metric::Dot, &exclude)?;
        assert_eq!(top.iter().len(), count);
        for ((found, query), excluded) in top.iter().zip(queries.outer_iter()).zip(exclude) {
            let scored = ids
                .iter()
                .zip(rows.outer_iter())
                .map(|(&id, row)| (-row.dot(&query) as i32, id));
            let mut all = Vec::from_iter(scored.filter(|(_, id)| !excluded.contains(id)));
            all.sort_unstable();
            let (scores, ids): (Vec<_>, Vec<_>) = all
                .iter()
                .take(k)
                .map(|&(score, id)| (-score as f32, id))
                .unzip();
            assert_eq!(found, (&ids[..], &scores[..]));
        }
    }
    Ok(())
}

#[test]
fn the_cosine_ignores_lengths_and_gives_zeros_a_score_of_zero() -> Result<()> {
    let rows = array![
        [0.0, 0.0],
        [30.0, 40.0],
        [1e-25, 0.0],
        [-1e25, 0.0],
        [0.0, 2.0]
    ];
    let (store, table) = filled(TableConfig::new(2), &[1, 2, 3, 4, 5], &rows)?;
    for count in [1, 8] {
        let mut queries = Array2::from_shape_fn((count + 1, 2), |(_, column)| [7.0, 0.0][column]);
        queries.row_mut(count).fill(0.0);
        let top = store
            .snapshot()
            .top_k(&table, queries.view(), 5, Metric::Cosine, &[])?;
        assert_eq!(
            top.of(0),
            (&[3, 2, 1, 5, 4][..], &[1.0, 0.6, 0.0, 0.0, -1.0][..])
        );
        assert_eq!(top.of(count), (&[1, 2, 3, 4, 5][..], &[0.0; 5][..]));
    }
    Ok(())
}

#[test]
fn bad_input_is_refused_by_name() -> Result<()> {
    let (store, table) = filled(TableConfig::new(2), &[7], &array![[1e30, 1.0]])?;
    let top = |queries: Array2<f32>, k, exclude: &[&[u64]]| {
        store
            .snapshot()
            .top_k(&table, queries.view(), k, Metric::Dot, exclude)
    };
    let refused = [
        (top(array![[1.0, 1.0]], 0, &[]), "`k`"),
        (top(array![[1.0]], 1, &[]), "expected 2 columns"),
        (top(array![[1.0, 1.0]], 1, &[&[], &[]]), "exclusions"),
    ];
    for (result, cause) in refused {
        assert!(result.is_err_and(
            |error| error.to_string().contains(cause) && error.to_string().contains("items")
        ));
    }
    for count in [1, 8] {
        for (value, cause) in [
            (f32::NAN, "holds a NaN"),
            (1e30, "the score of id 7 overflows"),
        ] {
            let result = top(Array2::from_elem((count, 2), value), 1, &[]);
            assert!(matches!(result, Err(Error::Invalid { reason, .. }) if reason.contains(cause)));
        }
    }
    assert_eq!(
        top(array![[1e30, 1.0]], usize::MAX, &[&[7]])?.of(0).0.len(),
        0
    );
    assert_eq!(top(Array2::zeros((0, 2)), 1, &[])?.iter().len(), 0);

    let empty = store.add_table("empty", TableConfig::new(2))?;
    assert_eq!(
        store
            .snapshot()
            .top_k(&empty, Array2::ones((9, 2)).view(), 1, Metric::Dot, &[])?
            .of(8)
            .0
            .len(),
        0
    );
    Ok(())
}
