"""The built-in operators: each module has a public function, and its formula in plain torch ops."""
