//! The commands and files that a page of the manual prints.

use std::fs;

use veil_tests::checkout;

pub struct Page {
    pub text: String,
}

impl Page {
    pub fn read(name: &str) -> Self {
        let text = fs::read_to_string(checkout().join("docs").join(name)).unwrap();
        Self { text }
    }

    /// The blocks of code under a heading, each with its language.
    pub fn blocks(&self, heading: &str) -> Vec<(&str, &str)> {
        let section = self.text.split_once(&format!("## {heading}\n")).unwrap().1;
        let section = section.split("\n## ").next().unwrap();
        let blocks = section.split("```").skip(1).step_by(2);
        blocks.map(|it| it.split_once('\n').unwrap()).collect()
    }

    pub fn commands(&self, heading: &str) -> Vec<&str> {
        let scripts = self.blocks(heading).into_iter().filter(|it| it.0 == "sh");
        let lines = scripts.flat_map(|it| it.1.lines());
        lines.map(|it| it.split(" #").next().unwrap()).collect()
    }
}
