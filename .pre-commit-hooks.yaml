- id: latentcode-audit
  name: latentcode audit
  description: Check Python files for five security weaknesses. pre-commit installs latentcode, with PyTorch.
  entry: latentcode audit
  language: python
  types: [python]
  require_serial: true

- id: latentcode-audit-system
  name: latentcode audit
  description: Check Python files for five security weaknesses, with the latentcode that is on PATH.
  entry: latentcode audit
  language: system
  types: [python]
  require_serial: true
