//! Results go to standard output. Progress, questions and errors go to standard error.

use std::{
    fmt::Display,
    io::{self, IsTerminal, Write},
    time::Duration,
};

use clap::{ColorChoice, ValueEnum};
use console::style;
use indicatif::{HumanBytes, HumanCount, ProgressBar, ProgressFinish, ProgressStyle};
use jiff::Timestamp;
use serde::Serialize;
use tabwriter::TabWriter;

use crate::exit::{Code, Failure, Outcome};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Text,
    Json,
    Yaml,
}

impl Format {
    pub fn print<T: Serialize>(self, value: &T, text: impl FnOnce(&T) -> String) -> Outcome<()> {
        let text = match self {
            Self::Text => text(value),
            Self::Json => serde_json::to_string_pretty(value).map_err(|error| unprintable(&error))?,
            Self::Yaml => serde_saphyr::to_string(value).map_err(|error| unprintable(&error))?,
        };
        write(format!("{}\n", text.trim_end()).as_bytes())
    }
}

fn unprintable(error: &dyn Display) -> Failure {
    Failure::new(format!("cannot print the result: {error}"))
}

/// A reader that has gone, such as `head`, is no failure.
pub fn write(bytes: &[u8]) -> Outcome<()> {
    match io::stdout().write_all(bytes).and_then(|()| io::stdout().flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(unprintable(&error)),
        _ => Ok(()),
    }
}

/// A list that is printed as it grows, since it may not fit in memory.
pub struct Rows {
    format: Format,
    heading: String,
    out: io::BufWriter<io::Stdout>,
    pub count: u64,
}

impl Rows {
    pub fn new(format: Format, heading: String) -> Self {
        Self { format, heading, out: io::BufWriter::new(io::stdout()), count: 0 }
    }

    pub fn push<T: Serialize>(&mut self, row: &T, text: impl FnOnce() -> String) -> Outcome<()> {
        let text = match self.format {
            Format::Text if self.count == 0 => format!("{}\n{}\n", style(&self.heading).bold(), text()),
            Format::Text => text() + "\n",
            Format::Json => {
                let json = serde_json::to_string(row).map_err(|error| unprintable(&error))?;
                format!("{}\n  {json}", if self.count == 0 { '[' } else { ',' })
            }
            Format::Yaml => serde_saphyr::to_string(&vec![row]).map_err(|error| unprintable(&error))?,
        };
        self.count += 1;
        self.out.write_all(text.as_bytes()).map_err(Self::failure)
    }

    pub fn finish(mut self) -> Outcome<()> {
        let end = match (self.format, self.count) {
            (Format::Json | Format::Yaml, 0) => "[]\n",
            (Format::Json, _) => "\n]\n",
            _ => "",
        };
        self.out.write_all(end.as_bytes()).and_then(|()| self.out.flush()).map_err(Self::failure)
    }

    fn failure(error: io::Error) -> Failure {
        if error.kind() == io::ErrorKind::BrokenPipe { Failure::unread() } else { unprintable(&error) }
    }
}

/// Such as `1 key` or `4,000 keys`.
pub fn count(number: impl TryInto<u64>, noun: &str) -> String {
    let number = number.try_into().unwrap_or(0);
    format!("{} {noun}{}", HumanCount(number), if number == 1 { "" } else { "s" })
}

/// A command line that a shell would split into these words.
pub fn command(words: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let quote = |word: &str| shlex::try_quote(&plain(word)).map(String::from).unwrap_or_default();
    words.into_iter().map(|word| quote(word.as_ref())).collect::<Vec<_>>().join(" ")
}

/// A key or a glob as a word of a command line, where it must not look like a flag.
pub fn glob_argument(text: &str) -> String {
    text.strip_prefix('-').map_or_else(|| text.to_owned(), |rest| format!("\\x2d{rest}"))
}

/// What to add when nothing has matched a glob.
pub fn prefix_advice(glob: &str) -> String {
    if glob.contains('*') { String::new() } else { format!(" For a prefix, write {}", command([format!("{glob}*")])) }
}

pub fn choose_colour(choice: ColorChoice) {
    if choice != ColorChoice::Auto {
        console::set_colors_enabled(choice == ColorChoice::Always);
        console::set_colors_enabled_stderr(choice == ColorChoice::Always);
    }
}

pub fn say(line: impl Display) {
    let _ = writeln!(io::stderr(), "{line}");
}

/// Fails unless somebody types `word` on the terminal.
pub async fn confirm(word: &str, prompt: &str) -> Outcome<()> {
    if !io::stdin().is_terminal() {
        return Err(Failure::usage("nothing was changed: there is no terminal to ask on, so pass --yes"));
    }
    eprint!("{prompt}: ");
    let answer = tokio::task::spawn_blocking(|| io::stdin().lines().next()?.ok()).await.ok().flatten();
    match answer {
        Some(answer) if answer.trim() == word => Ok(()),
        _ => Err(Failure::new(format!("nothing was changed: the answer was not {word:?}"))),
    }
}

pub async fn confirm_cluster(cluster: &str, action: &str) -> Outcome<()> {
    confirm(cluster, &format!("Type the cluster's name to {action}")).await
}

pub fn warn(message: &str) {
    say(format!("{} {}", style("warning:").for_stderr().yellow().bold(), plain(message)));
}

pub fn report(Failure { code, message }: Failure) -> Code {
    if code != Code::DONE {
        say(format!("{} {}", style("error:").for_stderr().red().bold(), plain(&message)));
    }
    code
}

/// Text that others wrote must not steer the terminal, or break a table.
pub fn plain(text: &str) -> String {
    text.replace(char::is_control, " ")
}

/// Lines up the cells, which tabs separate.
pub fn table(rows: impl IntoIterator<Item = String>) -> String {
    let text: String = rows.into_iter().map(|row| row + "\n").collect();
    let mut writer = TabWriter::new(Vec::new()).ansi(true).padding(3);
    let aligned = writer.write_all(text.as_bytes()).ok().and_then(|()| writer.into_inner().ok());
    let aligned = aligned.and_then(|bytes| String::from_utf8(bytes).ok()).unwrap_or(text);
    aligned.lines().map(|line| format!("{}\n", line.trim_end())).collect()
}

/// Says what a command is about to do, as labels with their texts.
pub fn say_plan<'a>(rows: impl Iterator<Item = (&'a str, String)>) {
    say(table(rows.map(|(label, text)| format!("{}\t{}", style(label).for_stderr().bold(), plain(&text)))));
}

pub fn heading(cells: &[&str]) -> String {
    cells.iter().map(|cell| style(cell).bold().to_string()).collect::<Vec<_>>().join("\t")
}

pub fn or_dash(value: Option<impl Display>) -> String {
    value.map(|value| plain(&value.to_string())).filter(|text| !text.is_empty()).unwrap_or_else(|| "-".to_owned())
}

pub fn bytes(size: impl TryInto<u64>) -> String {
    HumanBytes(size.try_into().unwrap_or(0)).to_string()
}

/// Such as `5m ago` or `in 3d`.
pub fn relative(time: Timestamp, now: Timestamp) -> String {
    let seconds = time.duration_since(now).as_secs();
    let span = match seconds.unsigned_abs() {
        span @ ..120 => format!("{span}s"),
        span @ ..7200 => format!("{}m", span / 60),
        span @ ..172_800 => format!("{}h", span / 3600),
        span => format!("{}d", span / 86_400),
    };
    if seconds > 0 { format!("in {span}") } else { format!("{span} ago") }
}

/// One line for each step, and on a terminal a spinner or a bar below the last.
pub struct Progress {
    bar: ProgressBar,
    step: String,
}

impl Progress {
    pub fn new() -> Self {
        let bar = ProgressBar::no_length().with_finish(ProgressFinish::AndClear);
        let progress = Self { bar, step: String::new() };
        progress.spin();
        progress.bar.enable_steady_tick(Duration::from_millis(120));
        progress
    }

    pub fn step(&mut self, step: &str) {
        if self.step != step {
            step.clone_into(&mut self.step);
            self.bar.suspend(|| say(plain(step)));
            self.spin();
        }
    }

    pub fn bytes(&self, done: u64, total: u64) {
        self.fill("{spinner} {bar:30.cyan} {bytes} of {total_bytes}, {elapsed}", done, total);
    }

    pub fn count(&self, done: u64, total: u64) {
        self.fill("{spinner} {bar:30.cyan} {pos} of {len}, {elapsed}", done, total);
    }

    /// For as long as results go to the same terminal.
    pub fn hide(&self) {
        self.bar.finish_and_clear();
        self.bar.set_draw_target(indicatif::ProgressDrawTarget::hidden());
    }

    fn spin(&self) {
        self.restyle("{spinner} {elapsed}");
        self.bar.unset_length();
    }

    fn fill(&self, template: &str, done: u64, total: u64) {
        let is_new = self.bar.length() != Some(total);
        self.bar.set_position(done);
        if is_new {
            self.bar.set_length(total);
            self.restyle(template);
        }
    }

    fn restyle(&self, template: &str) {
        self.bar.set_style(ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_spinner()));
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
