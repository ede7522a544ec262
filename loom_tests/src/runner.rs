//! The command line. `loom_tests/run` describes it.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::error::Error;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Mutex;
use std::time::Instant;
use std::{env, thread};

use crate::Model;
use crate::depth::Tier;
use crate::record::{Record, Row};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

struct Options {
    filters: Vec<String>,
    skips: Vec<String>,
    tier: Tier,
    jobs: usize,
    fail_fast: bool,
    list: bool,
    record: bool,
}

impl Options {
    fn parse(mut arguments: impl Iterator<Item = String>) -> Result<Self> {
        let mut options = Self {
            filters: Vec::new(),
            skips: Vec::new(),
            tier: Tier::Quick,
            jobs: thread::available_parallelism()?.get(),
            fail_fast: false,
            list: false,
            record: false,
        };
        while let Some(argument) = arguments.next() {
            let mut value = || arguments.next().ok_or(format!("{argument} needs a value"));
            match argument.as_str() {
                "--full" => options.tier = Tier::Full,
                "--bound" => options.tier = Tier::Fixed(value()?.parse()?),
                "--tune" => options.tier = Tier::Tune(value()?.parse()?),
                "--jobs" => options.jobs = value()?.parse::<std::num::NonZero<_>>()?.get(),
                "--skip" => options.skips.push(value()?),
                "--fail-fast" => options.fail_fast = true,
                "--list" => options.list = true,
                "--record" => options.record = true,
                other if other.starts_with('-') => Err(format!("unknown option {other}"))?,
                _ => options.filters.push(argument),
            }
        }
        if options.record && !matches!(options.tier, Tier::Full | Tier::Tune(_)) {
            Err("--record needs --full or --tune")?;
        }
        Ok(options)
    }

    /// The models that the filters name, in the order of the filters.
    fn select<'a>(&self, models: &'a [Model]) -> Result<Vec<&'a Model>> {
        let first_of = |parts: &[String], model: &Model| {
            parts.iter().position(|part| model.name.contains(part))
        };
        let idle = |filter: &&String| !models.iter().any(|model| model.name.contains(*filter));
        if let Some(filter) = self.filters.iter().find(idle) {
            Err(format!("no model's name contains {filter}"))?;
        }
        let mut selected: Vec<_> = (models.iter())
            .filter(|model| self.filters.is_empty() || first_of(&self.filters, model).is_some())
            .filter(|model| first_of(&self.skips, model).is_none())
            .collect();
        selected.sort_by_key(|model| first_of(&self.filters, model));
        Ok(selected)
    }
}

/// Runs those of `models` that the command line selects.
///
/// # Errors
///
/// If a model fails, the command line is wrong, or the record cannot be read or written.
pub fn run(models: &[Model]) -> Result<()> {
    let options = Options::parse(env::args().skip(1))?;
    let names: BTreeSet<_> = models.iter().map(|model| &model.name).collect();
    assert_eq!(names.len(), models.len(), "two models have one name");
    let selected = options.select(models)?;
    if options.list {
        selected.iter().for_each(|model| println!("{}", model.name));
        return Ok(());
    }

    let mut record = Record::read()?;
    record.rows.retain(|name, _| names.contains(name));
    let (record, queue) = (Mutex::new(record), Mutex::new(selected.into_iter()));
    let (results, start) = (Mutex::new(Vec::new()), Instant::now());
    panic::set_hook(Box::new(|panic| {
        // Loom ends each of its threads with a panic that has no message.
        if panic.payload_as_str().is_some() {
            FIRST_PANIC.set(FIRST_PANIC.take().or_else(|| Some(panic.to_string())));
        }
    }));
    let next = || queue.lock().unwrap().next();
    let work = || {
        while let Some(model) = next() {
            let passed = run_one(model, &options, &record)?;
            results.lock().unwrap().push((&model.name, passed));
            if !passed && options.fail_fast {
                *queue.lock().unwrap() = Vec::new().into_iter();
            }
        }
        std::io::Result::Ok(())
    };
    thread::scope(|scope| {
        let workers: Vec<_> = (0..options.jobs).map(|_| scope.spawn(work)).collect();
        (workers.into_iter()).try_for_each(|worker| worker.join().expect("models are caught"))
    })?;

    let (passed, failed): (Vec<_>, Vec<_>) =
        (results.into_inner().unwrap().into_iter()).partition(|&(_, passed)| passed);
    let (passed, elapsed) = (passed.len(), start.elapsed());
    println!("{passed} passed, {} failed, in {elapsed:.0?}", failed.len());
    match Vec::from_iter(failed.iter().map(|(name, _)| name.as_str())).join(", ") {
        names if names.is_empty() => Ok(()),
        names => Err(format!("failed: {names}").into()),
    }
}

thread_local! {
    /// The cause of a model's failure. Any later panic is loom unwinding the other threads.
    static FIRST_PANIC: Cell<Option<String>> = const { Cell::new(None) };
}

/// Prints a line about the model, and says whether it passed.
fn run_one(model: &Model, options: &Options, record: &Mutex<Record>) -> std::io::Result<bool> {
    let (name, start) = (&model.name, Instant::now());
    let recorded = record.lock().unwrap().rows.get(name).copied();
    let result = panic::catch_unwind(AssertUnwindSafe(|| model.run(options.tier, recorded)));
    let result = result.map_err(|_| FIRST_PANIC.take().unwrap_or_default());

    let verdict = match (result, model.expected_failure) {
        (Ok(row), None) => {
            if options.record {
                let mut record = record.lock().unwrap();
                record.rows.insert(name.clone(), row);
                record.write()?;
            }
            Ok(describe(row))
        }
        (Ok(_), Some(expected)) => Err(format!("it should have failed with \"{expected}\"")),
        (Err(message), Some(expected)) if message.contains(expected) => {
            Ok("fails as it must".into())
        }
        (Err(message), _) => Err(message),
    };
    match &verdict {
        Ok(summary) => println!("ok {name}: {summary}, {:.1?}", start.elapsed()),
        Err(message) => println!("FAILED {name}: {message}"),
    }
    Ok(verdict.is_ok())
}

fn describe(row: Row) -> String {
    let (threads, bound, executions) = (row.threads, row.bound_in_words(), row.executions);
    format!("threads {threads}, bound {bound}, executions {executions}")
}
