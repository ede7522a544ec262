//! Eviction by frequency.

use tensorhold::embedding::EvictBy;

use crate::common::message;
use crate::support::*;

#[test]
fn popular_rows_outlast_a_burst_of_rare_ids_and_go_once_they_are_popular_no_more() {
    for (policy, survivors) in [(EvictBy::Recency, 0), (EvictBy::Frequency, 50)] {
        let (store, table) = store_with(counters(1).max_rows(100).evict_by(policy));
        let popular = Vec::from_iter(0..50);
        let left = || {
            store
                .snapshot()
                .found(&table, &popular)
                .unwrap()
                .into_iter()
                .filter(|&found| found)
                .count()
        };
        let mut rare = (1..).map(|batch| Vec::from_iter(100 * batch..100 * batch + 50));
        (0..10).for_each(|_| _ = count(&store, &table, &popular));
        rare.by_ref()
            .take(20)
            .for_each(|ids| _ = count(&store, &table, &ids));
        assert_eq!((left(), store.snapshot().len(&table)), (survivors, 100));
        // A count of 8 takes three half-lives of 32 steps to decay to one.
        rare.take(80)
            .for_each(|ids| _ = count(&store, &table, &ids));
        assert_eq!(left(), 0);
    }
}

#[test]
fn it_needs_a_limit() {
    let (store, table) = store_with(counters(1));
    let said = message(store.reconfigure(&table, counters(1).evict_by(EvictBy::Frequency)));
    assert!(said.contains("needs a `max_rows`"), "{said}");
}

#[test]
fn rows_from_before_the_policy_count_towards_the_limit() {
    let (store, table) = store_with(counters(1));
    count(&store, &table, &[1, 2, 3]);
    let config = counters(1).max_rows(3).evict_by(EvictBy::Frequency);
    store.reconfigure(&table, config).unwrap();
    let mut writer = store.writer(0);
    writer.remove(&table, &[1]).unwrap();
    writer.commit().unwrap();
    let evicted = [4, 5].map(|id| count(&store, &table, &[id; 3]).evicted);
    assert_eq!(evicted, [0, 1]);
    assert_eq!(store.snapshot().ids(&table).unwrap(), [3, 4, 5]);
}
