# The units are Type=notify, so they would never start a daemon that was built without libsystemd.
if not libsystemd.found()
  subdir_done()
endif

# For a prefix such as ~/.local, systemd looks for user units only under share/.
is_system_prefix = get_option('prefix') in ['/usr', '/usr/local']
unit_dirs = {
  'system': 'lib/systemd/system',
  'user': (is_system_prefix ? 'lib' : get_option('datadir')) / 'systemd/user',
}
unit_values = {'bindir': get_option('prefix') / get_option('bindir')}
subdir('system')
subdir('user')
