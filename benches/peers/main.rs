//! The store beside what people use now. Every side has the same hasher, values and work.

mod dependencies;
mod reads;
mod rows;
mod sizes;
mod versions;
mod writes;

use tensorhold_benches::report::Report;

fn main() {
    let report = Report::start();
    reads::run(&report);
    versions::run(&report);
    writes::run(&report);
    dependencies::run(&report);
    rows::run(&report);
    sizes::run(&report);
}
