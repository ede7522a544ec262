//! A peer in a Python process of its own, which takes its turns when it is told to.

use std::io::{BufRead, BufReader, Write};
use std::ops::Range;
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context, Result};

use crate::workload::{BAG, DIM, RATE, Workload};

pub struct Peer {
    process: Child,
    answers: BufReader<ChildStdout>,
}

impl Peer {
    pub fn start(python: &Path, name: &str, workload: &Workload, threads: usize) -> Result<Self> {
        let sizes = [
            threads,
            workload.rows,
            DIM,
            workload.bags,
            BAG,
            workload.dense.len(),
        ];
        let mut process = Command::new(python)
            .arg(concat!(
                env!("CARGO_MANIFEST_DIR"),
                "/embedding/torch_step.py"
            ))
            .args([name, &RATE.to_string()])
            .args(sizes.map(|size| size.to_string()))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .with_context(|| format!("cannot start {}", python.display()))?;
        let rows = Vec::from_iter(workload.dense.iter().flat_map(|row| row.to_ne_bytes()));
        process
            .stdin
            .as_mut()
            .expect("it is piped")
            .write_all(&rows)?;
        let answers = BufReader::new(process.stdout.take().expect("it is piped"));
        let mut peer = Self { process, answers };
        peer.time(0..1)?; // So that it has started before anything else is timed.
        Ok(peer)
    }

    /// The nanoseconds for each of these `batches`.
    pub fn time(&mut self, batches: Range<usize>) -> Result<f64> {
        let orders = self.process.stdin.as_mut().expect("it is piped");
        writeln!(orders, "{} {}", batches.start, batches.end)?;
        let mut answer = String::new();
        self.answers.read_line(&mut answer)?;
        answer.trim().parse().context("the peer has failed")
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        // Waiting closes its input, at which it ends.
        let _ = self.process.wait();
    }
}
