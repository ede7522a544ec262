//! The same work in a container ten times the usual size. Here the peer is ourselves, at the usual
//! size, so 1 means that the size costs nothing.

use tensorhold::ndarray::Array2;
use tensorhold::{AveragingProxy, DependencyMap, Holder};
use tensorhold_benches::race::Race;
use tensorhold_benches::report::Report;
use tensorhold_benches::workloads::{graph, holder, model, tensor};

use crate::{dependencies, reads, rows, writes};

/// Compares `sample` on what `make` gives for ten times `usual`, and for `usual`.
fn tenfold<S>(
    report: &Report,
    work: &str,
    usual: usize,
    make: impl Fn(usize) -> S,
    sample: impl Fn(Race, &S) -> f64,
) {
    if report.wants(work) {
        let [large, small] = [10 * usual, usual].map(make);
        report.compare_on(
            1,
            work,
            &[
                ("ours", &|race| sample(race, &large)),
                ("a tenth of that", &|race| sample(race, &small)),
            ],
        );
    }
}

pub fn run(report: &Report) {
    let scale = |size: usize| if report.quick { size / 100 } else { size };
    // The same 1,000 names are used at either size.
    let (used, filled) = (&model(1000), |names| holder(&model(names)));
    let names = &Vec::from_iter(used.iter().map(|(name, _)| name.as_str()));
    tenfold(
        report,
        "Growth: `get` among 1,000,000",
        scale(100_000),
        filled,
        |race, holder| race.run(|_| || reads::each(names, |name| holder.get(name).unwrap())),
    );
    tenfold(
        report,
        "Growth: `set` among 1,000,000",
        scale(100_000),
        filled,
        |race, holder| {
            writes::sets(race, used, 100, |name, tensor| {
                drop(holder.set(name, tensor).unwrap())
            })
        },
    );

    let crowded = |groups| {
        let map = DependencyMap::new();
        for group in graph(groups, &Vec::from_iter((0..groups / 2).map(|_| tensor()))) {
            map.add(&group, 0);
        }
        map
    };
    tenfold(
        report,
        "Growth: dependencies among 1,000,000 groups",
        scale(100_000),
        crowded,
        dependencies::sample,
    );

    let table = |rows| AveragingProxy::new(Array2::from_elem((rows, 16), 1.0));
    let rounds = &rows::rounds(8, scale(1_000_000));
    tenfold(
        report,
        "Growth: row writes in 10,000,000 rows",
        scale(1_000_000),
        table,
        |race, table| rows::ours(race, table, rounds),
    );
    let crew = |workers| (table(100_000), rows::rounds(workers, 100_000));
    tenfold(
        report,
        "Growth: row writes by 80 workers",
        8,
        crew,
        |race, (table, rounds)| rows::ours(race, table, rounds),
    );
}
