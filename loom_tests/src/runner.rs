//! The command line. `loom_tests/run` describes it.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::error::Error;
use std::panic::{self, AssertUnwindSafe};
use std::process::Command;
use std::time::Instant;
use std::{env, thread};

use crate::Model;
use crate::depth::{ALSO_FAST, Tier};
use crate::record::{Record, Row};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

struct Options {
    filters: Vec<String>,
    skips: Vec<String>,
    tier: Tier,
    jobs: usize,
    /// Which of the jobs this process is, if another started it.
    job: Option<usize>,
    fast: bool,
    unbounded: bool,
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
            job: None,
            fast: false,
            unbounded: false,
            fail_fast: false,
            list: false,
            record: false,
        };
        while let Some(argument) = arguments.next() {
            let mut value = || arguments.next().ok_or(format!("{argument} needs a value"));
            match argument.as_str() {
                "--fast" => options.fast = true,
                "--unbounded" => options.unbounded = true,
                "--full" => options.tier = Tier::Full,
                "--bound" => options.tier = Tier::Fixed(value()?.parse()?),
                "--tune" => options.tier = Tier::Tune(value()?.parse()?),
                "--jobs" => options.jobs = value()?.parse::<std::num::NonZero<_>>()?.get(),
                "--job" => options.job = Some(value()?.parse()?),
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
    fn select<'a>(&self, models: &'a [Model], record: &Record) -> Result<Vec<&'a Model>> {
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
            .filter(|model| !self.fast || model.is_fast(record.rows.get(&model.name)))
            .filter(|model| !self.unbounded || record.is_unbounded(&model.name))
            .collect();
        // A search for a failure tries the cheapest first.
        let cost = |model: &Model| {
            record
                .rows
                .get(&model.name)
                .filter(|_| self.fail_fast)
                .map(|row| row.executions)
        };
        selected.sort_by_key(|model| (first_of(&self.filters, model), cost(model)));
        Ok(selected)
    }
}

/// Runs those of `models` that the command line selects.
///
/// # Errors
///
/// If a model fails, the command line is wrong, or the record cannot be read or written.
pub fn run(mut models: Vec<Model>) -> Result<()> {
    let options = Options::parse(env::args().skip(1))?;
    let mut record = Record::read()?;
    let bounded = models
        .iter()
        .filter(|model| model.needs_a_twin(record.rows.get(&model.name)));
    models.extend(Vec::from_iter(bounded.map(Model::on_stand_ins)));
    let models = &models[..];
    let names: BTreeSet<_> = models.iter().map(|model| &model.name).collect();
    assert_eq!(names.len(), models.len(), "two models have one name");
    for name in ALSO_FAST {
        assert!(names.contains(&name.to_owned()), "no model is named {name}");
    }
    let selected = options.select(models, &record)?;
    if options.list {
        selected.iter().for_each(|model| println!("{}", model.name));
        return Ok(());
    }

    if options.jobs > 1 && options.job.is_none() && !options.record {
        return run_jobs(options.jobs);
    }
    let (job, jobs) = options.job.map_or((0, 1), |job| (job, options.jobs));

    panic::set_hook(Box::new(|panic| {
        // Loom ends each of its threads with a panic that has no message.
        if panic.payload_as_str().is_some() {
            FIRST_PANIC.set(FIRST_PANIC.take().or_else(|| Some(panic.to_string())));
        }
    }));
    let (mut passed, mut failed, start) = (0, Vec::new(), Instant::now());
    for model in selected.into_iter().skip(job).step_by(jobs) {
        if run_one(model, models, &options, &mut record)? {
            passed += 1;
        } else {
            failed.push(model.name.as_str());
            if options.fail_fast {
                break;
            }
        }
    }
    println!(
        "{passed} passed, {} failed, in {:.0?}",
        failed.len(),
        start.elapsed()
    );
    match failed[..] {
        [] => Ok(()),
        _ => Err(format!("failed: {}", failed.join(", ")).into()),
    }
}

/// Shares the models among processes. Loom maps a stack for each thread of each execution, so
/// threads of one process would spend their time interrupting each other.
fn run_jobs(jobs: usize) -> Result<()> {
    let start = |job: usize| {
        let share = [
            "--jobs".into(),
            jobs.to_string(),
            "--job".into(),
            job.to_string(),
        ];
        Command::new(env::current_exe()?)
            .args(env::args().skip(1))
            .args(share)
            .spawn()
    };
    let mut failures = 0;
    for job in Vec::from_iter((0..jobs).map(start)) {
        failures += usize::from(!job?.wait()?.success());
    }
    match failures {
        0 => Ok(()),
        _ => Err(format!("{failures} of {jobs} jobs failed").into()),
    }
}

thread_local! {
    /// The cause of a model's failure. Any later panic is loom unwinding the other threads.
    static FIRST_PANIC: Cell<Option<String>> = const { Cell::new(None) };
}

/// Prints a line about the model, and says whether it passed.
fn run_one(
    model: &Model,
    all: &[Model],
    options: &Options,
    record: &mut Record,
) -> std::io::Result<bool> {
    let (name, start) = (&model.name, Instant::now());
    let recorded = record.rows.get(name).copied();
    let result = panic::catch_unwind(AssertUnwindSafe(|| model.run(options.tier, recorded)));
    let result = result.map_err(|_| FIRST_PANIC.take().unwrap_or_default());

    let verdict = match (result, model.expected_failure) {
        (Ok(row), None) => {
            if options.record {
                *record = Record::read()?; // Another job may have written it.
                record.rows.insert(name.clone(), row);
                record.write(all)?;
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
