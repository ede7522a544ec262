//! Our side of `measure.py`: loads FROM, saves it to TO, and prints the seconds that each took and
//! the bytes that each added to the process's peak memory.

use std::error::Error;
use std::time::Instant;
use std::{env, fs};

use tensorhold::checkpoint;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result<()> {
    let [from, to] = [1, 2].map(|position| env::args_os().nth(position).ok_or("give FROM and TO"));
    let (from, to) = (from?, to?);
    let snapshot = measure(|| checkpoint::load(from))?;
    measure(|| checkpoint::save(&snapshot, to))
}

fn measure<T>(work: impl FnOnce() -> tensorhold::Result<T>) -> Result<T> {
    fs::write("/proc/self/clear_refs", "5")?; // Resets the peak.
    let (before, start) = (peak_bytes()?, Instant::now());
    let result = work()?;
    let seconds = start.elapsed().as_secs_f64();
    println!("{seconds} {}", peak_bytes()?.saturating_sub(before));
    Ok(result)
}

fn peak_bytes() -> Result<u64> {
    let status = fs::read_to_string("/proc/self/status")?;
    let mut words = status
        .split_whitespace()
        .skip_while(|&word| word != "VmHWM:");
    Ok(words.nth(1).ok_or("no peak is reported")?.parse::<u64>()? * 1024)
}
