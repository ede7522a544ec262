//! `report.md`, which is both the report on the models and the source of their bounds.

use std::collections::BTreeMap;
use std::{fs, io};

use crate::Model;
use crate::model::{Bound, Kind, TWIN};

const PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/report.md");

/// The prose above this is written by hand, and all below it by a run.
const COUNTS: &str =
    "| Kind | Models | No bound | No bound on stand-ins only | Bounded |\n|---|--:|--:|--:|--:|\n";

const HEADING: &str =
    "| Model | Threads | Bound | Executions | Given up at |\n|---|--:|--:|--:|--:|\n";

/// How far one model was explored.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Row {
    pub(crate) threads: usize,
    pub(crate) bound: Bound,
    pub(crate) executions: usize,
    /// The executions after which a search with no bound was given up. Zero if none was.
    pub(crate) given_up: usize,
}

impl Row {
    pub(crate) fn bound_in_words(&self) -> String {
        self.bound.map_or("none".into(), |bound| bound.to_string())
    }

    fn parse(line: &str) -> Option<(String, Self)> {
        let cells: Vec<_> = line.split('|').map(str::trim).collect();
        let ["", name, threads, bound, executions, given_up, ""] = cells[..] else {
            return None;
        };
        let number_unless = |blank, cell: &str| (cell != blank).then(|| cell.parse()).transpose();
        let row = Self {
            threads: threads.parse().ok()?,
            bound: number_unless("none", bound).ok()?,
            executions: executions.parse().ok()?,
            given_up: number_unless("", given_up).ok()?.unwrap_or(0),
        };
        Some((name.trim_matches('`').into(), row))
    }
}

pub(crate) struct Record {
    prose: String,
    pub(crate) rows: BTreeMap<String, Row>,
}

impl Record {
    pub(crate) fn read() -> io::Result<Self> {
        let malformed = |part| io::Error::other(format!("{PATH}: cannot read {part}"));
        let text = fs::read_to_string(PATH)?;
        let (prose, table) = text.split_once(HEADING).ok_or(malformed("the heading"))?;
        let (prose, _) = prose.split_once(COUNTS).ok_or(malformed("the counts"))?;
        let rows = (table.lines()).map(|line| Row::parse(line).ok_or_else(|| malformed(line)));
        Ok(Self {
            prose: prose.into(),
            rows: rows.collect::<io::Result<_>>()?,
        })
    }

    pub(crate) fn is_unbounded(&self, name: &str) -> bool {
        self.rows.get(name).is_some_and(|row| row.bound.is_none())
    }

    /// A row for each kind. Twins count with their models.
    fn counts(&self, models: &[Model]) -> String {
        let kinds = [
            (Kind::UpdateAndRead, "an update against a read"),
            (Kind::TwoWrites, "two writes"),
            (Kind::ThreeThreads, "three threads"),
            (Kind::Freeze, "a frozen thread"),
        ];
        let row = |(kind, words)| {
            let names = models
                .iter()
                .filter(|model| model.kind == kind)
                .map(|model| &model.name);
            let names = Vec::from_iter(
                names.filter(|name| self.rows.contains_key(*name) && !name.starts_with(TWIN)),
            );
            let (real, rest): (Vec<&String>, Vec<_>) =
                names.iter().partition(|name| self.is_unbounded(name));
            let twins = rest
                .iter()
                .filter(|name| self.is_unbounded(&format!("{TWIN}{name}")))
                .count();
            format!(
                "| {words} | {} | {} | {twins} | {} |\n",
                names.len(),
                real.len(),
                rest.len() - twins
            )
        };
        kinds.map(row).concat()
    }

    pub(crate) fn write(&self, models: &[Model]) -> io::Result<()> {
        let mut text = format!("{}{COUNTS}{}\n{HEADING}", self.prose, self.counts(models));
        for (name, row) in self
            .rows
            .iter()
            .filter(|(name, _)| models.iter().any(|model| model.name == **name))
        {
            let (threads, bound, executions) = (row.threads, row.bound_in_words(), row.executions);
            let given_up = match row.given_up {
                0 => String::new(),
                executions => format!("{executions} "),
            };
            text += &format!("| `{name}` | {threads} | {bound} | {executions} | {given_up}|\n");
        }
        // By a rename, since another job may be reading it.
        let draft = format!("{PATH}.{}", std::process::id());
        fs::write(&draft, text).and_then(|()| fs::rename(draft, PATH))
    }
}
