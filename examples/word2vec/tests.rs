//! The whole program, from a command line to its report and output file.

mod resuming;

use std::fs;
use std::io::Read;
use std::path::PathBuf;

use clap::Parser;
use flate2::read::GzDecoder;
use indicatif::ProgressBar;
use tempfile::TempDir;

use crate::corpus::BUILT_IN;
use crate::random::Random;
use crate::ranks::Ranks;
use crate::ranks::Signal;
use crate::settings::Settings;

fn parse(flags: &str) -> Result<Settings, clap::Error> {
    Settings::try_parse_from(["word2vec"].into_iter().chain(flags.split_whitespace()))
}

pub fn settings(flags: &str) -> Settings {
    parse(flags).unwrap()
}

/// A folder holding a corpus, and the places for the output and any checkpoint.
struct Job {
    folder: TempDir,
    output: PathBuf,
    checkpoint: Option<PathBuf>,
}

impl Job {
    fn new(text: &str) -> Self {
        let folder = TempDir::new().unwrap();
        fs::write(folder.path().join("corpus.txt"), text).unwrap();
        let output = folder.path().join("vectors.txt");
        Self {
            folder,
            output,
            checkpoint: None,
        }
    }

    fn small() -> Self {
        Self::new(&BUILT_IN[..12_000])
    }

    /// The words in the output, which is text.
    fn words(&self) -> Vec<String> {
        let text = fs::read_to_string(&self.output).unwrap();
        let word = |line: &str| line.split_once(' ').unwrap().0.to_owned();
        text.lines().skip(1).map(word).collect()
    }

    /// The report, or the error as the user would see it.
    fn run(&self, flags: &str) -> Result<String, String> {
        self.run_until(flags, || None)
    }

    /// As [`Self::run`], with `caught` standing in for the signals. It is called between rounds.
    fn run_until(
        &self,
        flags: &str,
        caught: impl Fn() -> Option<Signal>,
    ) -> Result<String, String> {
        let mut settings = settings(flags);
        settings.corpus = Some(self.folder.path().join("corpus.txt"));
        settings.output = Some(self.output.clone());
        settings.checkpoint = self.checkpoint.clone();
        let mut report = Vec::new();
        crate::run(
            &settings,
            &mut Ranks::Alone,
            &ProgressBar::hidden(),
            &mut report,
            || Ok(caught),
        )
        .map_err(|error| format!("{error:#}"))?;
        Ok(String::from_utf8(report).unwrap())
    }
}

fn field<'a>(report: &'a str, name: &str) -> &'a str {
    let mut fields = report
        .lines()
        .filter_map(|line| line.trim().split_once(": "));
    fields.find(|&(found, _)| found == name).unwrap().1
}

#[test]
fn the_digest_follows_the_settings_and_never_the_threads() {
    let job = Job::small();
    let digest = |flags: &str| {
        let report = job
            .run(&format!("--dim 12 --epochs 1 --round-words 100 {flags}"))
            .unwrap();
        field(&report, "digest").to_owned()
    };
    let shared = digest("--threads 1");
    for threads in [1, 2, 2, 7] {
        assert_eq!(digest(&format!("--threads {threads}")), shared);
    }
    let per_pair = digest("--sampling per-pair --threads 1");
    assert_eq!(digest("--sampling per-pair --threads 7"), per_pair);
    assert_ne!(per_pair, shared);
    for change in ["--seed 2", "--workers 3", "--rule mean"] {
        assert_ne!(digest(change), shared, "{change}");
    }
}

#[test]
fn words_of_one_topic_become_neighbours_even_on_one_huge_line() {
    let mut random = Random::for_initial_vectors(1);
    let word =
        |position: usize| format!("{}{} ", ["sea", "farm"][position / 50 % 2], random.below(7));
    let job = Job::new(&(0..3000).map(word).collect::<String>());
    for sampling in ["shared", "per-pair"] {
        let flags = "--dim 16 --epochs 1 --workers 2 --window 3 --sample 0 --query SEA0,farm0";
        let report = job.run(&format!("{flags} --sampling {sampling}")).unwrap();
        assert_eq!(field(&report, "sea0").matches("sea").count(), 6, "{report}");
        assert_eq!(
            field(&report, "farm0").matches("farm").count(),
            6,
            "{report}"
        );
        assert_ne!(field(&report, "queries answered while training"), "0");
    }
}

#[test]
fn the_output_is_in_word2vec_text_format() {
    let job = Job::new("Sea, sea, SEA! Café café ship");
    fs::write(&job.output, "an older and longer file\n".repeat(100)).unwrap();
    job.run("--dim 3 --min-count 1").unwrap();
    let text = fs::read_to_string(&job.output).unwrap();
    let lines: Vec<Vec<&str>> = text.lines().map(|line| line.split(' ').collect()).collect();
    assert_eq!(lines.len(), 4);
    assert_eq!(lines[0], ["3", "3"]);
    for (line, word) in lines[1..].iter().zip(["sea", "café", "ship"]) {
        assert_eq!((line[0], line.len()), (word, 4));
        assert!(
            line[1..]
                .iter()
                .all(|number| number.parse::<f32>().unwrap().is_normal())
        );
    }
}

#[test]
fn the_binary_format_holds_the_bits_of_the_text_format() {
    let job = Job::new("Sea, sea, SEA! Café café ship");
    job.run("--dim 3 --min-count 1").unwrap();
    let mut expected = b"3 3\n".to_vec();
    for line in fs::read_to_string(&job.output).unwrap().lines().skip(1) {
        let (word, numbers) = line.split_once(' ').unwrap();
        let bytes = |number: &str| number.parse::<f32>().unwrap().to_le_bytes();
        expected.extend(format!("{word} ").bytes());
        expected.extend(numbers.split(' ').flat_map(bytes));
        expected.push(b'\n');
    }
    job.run("--dim 3 --min-count 1 --binary --output replaced")
        .unwrap();
    assert_eq!(fs::read(&job.output).unwrap(), expected);
}

#[test]
fn the_output_has_the_format_that_its_name_says() {
    let mut job = Job::new("Sea, sea, SEA! Café café ship");
    let mut written = |name: &str, flags: &str| {
        job.output = job.folder.path().join(name);
        job.run(&format!("--dim 3 --min-count 1 {flags}")).unwrap();
        fs::read(&job.output).unwrap()
    };
    let gunzip = |bytes: Vec<u8>| {
        let mut plain = Vec::new();
        GzDecoder::new(&bytes[..]).read_to_end(&mut plain).unwrap();
        plain
    };
    let flag = "--binary --output replaced";
    let (text, binary) = (written("v", ""), written("v", flag));
    assert_eq!(written("v.bin", ""), binary);
    assert_eq!(written("v.txt", flag), binary);
    assert_eq!(written("v.npy", ""), text);
    assert_eq!(gunzip(written("v.txt.gz", "")), text);
    assert_eq!(gunzip(written("v.bin.gz", "")), binary);
    assert_eq!(gunzip(written("v.gz", flag)), binary);
}

#[cfg(unix)]
#[test]
fn a_reader_of_the_earlier_output_keeps_it_whole() {
    let job = Job::new("sea ship");
    fs::write(&job.output, "earlier vectors").unwrap();
    let reader = fs::File::open(&job.output).unwrap();
    job.run("--dim 3 --min-count 1").unwrap();
    assert_eq!(std::io::read_to_string(reader).unwrap(), "earlier vectors");
    assert_eq!(job.words(), ["sea", "ship"]);
}

#[test]
fn ids_can_keep_their_case() {
    let job = Job::new("aB3 Ab3 x9");
    job.run("--dim 3 --min-count 1").unwrap();
    assert_eq!(job.words(), ["ab3", "x9"]);
    let report = job.run("--dim 3 --min-count 1 --keep-case --query Ab3");
    assert!(field(&report.unwrap(), "Ab3").contains("aB3"));
    assert_eq!(job.words(), ["aB3", "Ab3", "x9"]);
}

#[test]
fn a_bad_output_path_is_refused_before_the_corpus_is_read() {
    let mut job = Job::new("");
    for (path, reason) in [
        ("missing/vectors.txt", "cannot write the vectors"),
        (".", "cannot write the vectors"),
        ("./corpus.txt", "would overwrite the corpus"),
    ] {
        job.output = job.folder.path().join(path);
        let error = job.run("").unwrap_err();
        assert!(error.contains(reason), "{error}");
    }
}

#[test]
fn a_failed_run_gives_advice_and_leaves_the_output_alone() {
    let job = Job::small();
    for (flags, advice) in [
        ("--dim 16 --lr 10 --rule sum --sample 0", "lower --lr"),
        ("--dim 4096 --max-memory 0.001", "--max-memory"),
        ("--query zeppelin", "`zeppelin` is not in the corpus"),
    ] {
        let error = job.run(flags).unwrap_err();
        assert!(error.contains(advice), "{error}");
        assert!(!job.output.exists());
    }
    fs::write(&job.output, "earlier vectors").unwrap();
    assert!(
        job.run("--min-count 100000")
            .unwrap_err()
            .contains("corpus.txt")
    );
    assert_eq!(fs::read_to_string(&job.output).unwrap(), "earlier vectors");
}

#[test]
fn senseless_settings_are_refused_with_their_range() {
    for flags in [
        "--workers 0",
        "--workers 1000000",
        "--threads 0",
        "--epochs 0",
        "--dim 0",
        "--dim 99999999999999999999",
        "--lr 0",
        "--lr -0.1",
        "--lr nan",
        "--lr inf",
        "--window 0",
        "--negative 0",
        "--sample 2",
        "--min-count 0",
        "--round-words 1",
        "--checkpoint file --checkpoint-every -1",
    ] {
        let error = parse(flags).unwrap_err().to_string();
        assert!(error.contains("expected a number from"), "{flags}: {error}");
    }
}
