cmocka = dependency('cmocka', required: get_option('tests'), include_type: 'system')
if not cmocka.found()
  subdir_done()
endif

subdir('faults')
subdir('fuzz')
subdir('unit')

test('example', example, args: polyakd)
