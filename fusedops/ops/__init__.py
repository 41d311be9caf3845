"""The built-in operators: each package has a public function, its formula, its manifest and sample calls."""
