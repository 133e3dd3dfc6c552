//! Reads commands and manifests from `docs/`, so that journeys run what the manual shows.

use anyhow::{Context, Result};
use quorate_e2e::repository;

/// A page, or one of its sections.
pub struct Manual {
    page: String,
    text: String,
}

impl Manual {
    /// A command that continues over several lines becomes one line.
    pub fn page(page: &str) -> Result<Self> {
        let text = std::fs::read_to_string(repository().join("docs").join(page))?.replace("\\\n", "");
        Ok(Self { page: page.to_owned(), text })
    }

    pub fn section(self, heading: &str) -> Result<Self> {
        let text = self.text.split("\n## ").find_map(|section| section.strip_prefix(heading)?.strip_prefix('\n'));
        let text = text.with_context(|| format!("{} has no heading {heading:?}", self.page))?.to_owned();
        Ok(Self { text, ..self })
    }

    pub fn blocks(&self, language: &str) -> Vec<String> {
        let fence = format!("```{language}\n");
        self.text.split(&fence).skip(1).filter_map(|rest| rest.split("```").next()).map(str::to_owned).collect()
    }

    pub fn first_block(&self, language: &str) -> Result<String> {
        self.blocks(language).into_iter().next().with_context(|| format!("{} has no {language} there", self.page))
    }

    /// The first line of a shell block that has these words.
    pub fn command(&self, words: &str) -> Result<String> {
        let commands = self.blocks("sh").concat();
        let line = commands.lines().find(|line| line.contains(words));
        line.map(str::to_owned).with_context(|| format!("{} has no command with {words:?}", self.page))
    }
}
