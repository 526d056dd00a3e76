# Hydra writes no files of its own.
hydra:
  output_subdir: null
  run:
    dir: .
  help:
    template: |
      ${hydra.help.header}

      Groups, chosen as group=option:

      $APP_CONFIG_GROUPS
      Settings, changed as key.subkey=value (docs/config.md explains each):

      $CONFIG
