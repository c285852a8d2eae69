configure_file(
  input: 'polyakd.service.in',
  output: 'polyakd.service',
  configuration: unit_values,
  install_dir: unit_dirs['system'],
)
install_data('polyakd.socket', install_dir: unit_dirs['system'])
install_data('polyak.sysusers', rename: 'polyak.conf', install_dir: 'lib/sysusers.d')
