//! Completion, for kubectl's own mechanism and for shells.

use std::{env, ffi::OsString, io::Write, path::Path, sync::OnceLock, time::Duration};

use clap::{Command, FromArgMatches};
use clap_complete::{CompleteEnv, CompletionCandidate, engine, env::Shells};
use kube::ResourceExt;

use crate::{
    connection::Connection,
    exit::{Code, Failure, Outcome},
    session::Kind,
};

pub const HELP: &str = "\
To complete `kubectl quorate`, kubectl needs a link named kubectl_complete-quorate on the PATH:
  ln -s kubectl-quorate \"$(dirname \"$(command -v kubectl-quorate)\")/kubectl_complete-quorate\"";

const PROGRAM: &str = "kubectl-quorate";
const FOR_KUBECTL: &str = "kubectl_complete-quorate";
const VARIABLE: &str = "QUORATE_COMPLETE";
const TIMEOUT: Duration = Duration::from_secs(3);

/// Builds the whole command line. clap calls [`names`] with no arguments, so it cannot be passed there.
static COMMAND: OnceLock<fn() -> Command> = OnceLock::new();

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_parser = ["bash", "zsh", "fish", "powershell", "elvish"])]
    shell: String,
}

pub fn script(Args { shell }: &Args) -> Outcome {
    let shells = Shells::builtins();
    let completer = shells.completer(shell).ok_or_else(|| Failure::usage(format!("{shell} is not supported")))?;
    let written = completer.write_registration(VARIABLE, PROGRAM, PROGRAM, PROGRAM, &mut std::io::stdout());
    written.map(|()| Code::DONE).map_err(|error| Failure::new(format!("cannot print the script: {error}")))
}

/// Returns whether this process was started to complete a word, and has done so.
pub fn answer(command: fn() -> Command) -> bool {
    COMMAND.get_or_init(|| command);
    if !is_for_kubectl() {
        let (shell, folder) = (CompleteEnv::with_factory(command).var(VARIABLE), env::current_dir().ok());
        return shell.try_complete(env::args_os(), folder.as_deref()).unwrap_or_else(|error| error.exit());
    }
    let mut words = words();
    words.extend((words.len() == 1).then(OsString::new));
    let last = words.len() - 1;
    let wants_flag = words[last].to_string_lossy().starts_with('-');
    // With no folder it offers no files, and leaves those to the shell.
    let mut found = engine::complete(&mut command(), words, last, None).unwrap_or_default();
    found.retain(|word| !word.is_hide_set() && (wants_flag || !word.get_value().to_string_lossy().starts_with('-')));
    let mut out = std::io::stdout();
    for candidate in &found {
        let help = candidate.get_help().map(|help| format!("\t{help}")).unwrap_or_default();
        let _ = writeln!(out, "{}{}", candidate.get_value().display(), help.lines().next().unwrap_or_default());
    }
    // Cobra's directives: 0 lets the shell offer files, and 4 does not.
    let _ = writeln!(out, ":{}", if found.is_empty() { 0 } else { 4 });
    true
}

fn is_for_kubectl() -> bool {
    env::args_os().next().is_some_and(|program| Path::new(&program).file_stem().is_some_and(|stem| stem == FOR_KUBECTL))
}

/// The line that is being completed. A shell's script passes it after `--`.
fn words() -> Vec<OsString> {
    env::args_os().skip(if is_for_kubectl() { 0 } else { 2 }).collect()
}

/// The objects of the cluster and namespace that the line names so far. Any trouble gives none.
pub fn names<K: Kind>() -> Vec<CompletionCandidate> {
    let list = async {
        let typed = COMMAND.get()?().ignore_errors(true).try_get_matches_from(words()).ok()?;
        let session = Connection::from_arg_matches(&typed).ok()?.open().await.ok()?;
        session.readable::<K>().await.ok()
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().ok();
    let objects =
        runtime.and_then(|runtime| runtime.block_on(async { tokio::time::timeout(TIMEOUT, list).await.ok()? }));
    objects.iter().flatten().map(|object| CompletionCandidate::new(object.name_any())).collect()
}
